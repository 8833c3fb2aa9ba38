"""Stable hashes of JSON values, for cache keys and directory names."""

import hashlib
import json
import re


def hash_json(value: object) -> str:
    """Return the first 20 hex digits of the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def build_hashed_name(title: str, inputs: object) -> str:
    """Return a slug of `title` followed by a hash of `inputs`."""
    slug = "-".join(re.findall(r"\w+", title.lower()))[:40].strip("-")
    return f"{slug}-{hash_json(inputs)[:8]}"
