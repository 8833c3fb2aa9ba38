"""Parsing the study inputs other than a question list. No torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from cruxlocal.core.errors import InputError
from cruxlocal.inputs.tables import read_table
from cruxlocal.inputs.text_files import read_text

_TRUE_LABELS = ("true", "yes", "1", "same")
_FALSE_LABELS = ("false", "no", "0", "different")
_SETUP_KEYS = ("model", "reranker", "precision", "min_accuracy", "calibration_examples", "match", "pairs", "n")

PublishedPools = list[tuple[list[str], list[str]]]
"""Per question, the predicted cruxes and the cruxes extracted from rollouts."""


class LabelledPairs(NamedTuple):
    """Pairs of questions, and whether each pair is the same question."""

    pairs: list[tuple[str, str]]
    labels: list[bool]


def read_labelled_pairs(path: Path) -> LabelledPairs:
    """Return the rows of a table with the columns a, b and same."""
    pairs = []
    labels = []
    for row in read_table(path, [{"a"}, {"b"}, {"same"}]):
        first, second, label = (str(row.values.get(name, "")).strip() for name in ("a", "b", "same"))
        if not (first and second):
            raise InputError(f"{path}, row {row.number}: a and b must be questions, got {first!r} and {second!r}.")
        if label.lower() not in (*_TRUE_LABELS, *_FALSE_LABELS):
            raise InputError(f"{path}, row {row.number}: same must be true or false, got {label!r}.")
        pairs.append((first, second))
        labels.append(label.lower() in _TRUE_LABELS)
    return LabelledPairs(pairs, labels)


def read_published_pools(path: Path) -> PublishedPools | None:
    """Return the pools in a JSON file in the paper's format, or None for a file in any other format."""
    if path.suffix.lower() != ".json":
        return None
    text = read_text(path)
    if '"introspected"' not in text:
        return None
    try:
        pools = [(row["introspected"], row["extracted"]) for row in json.loads(text)["questions"]]
        if all(isinstance(pool, list) and all(crux.strip() for crux in pool) for pair in pools for pool in pair):
            return pools
    except ValueError, TypeError, KeyError, AttributeError:
        pass
    raise InputError(
        f'{path} must be {{"questions": [...]}}, each with "introspected" and "extracted" lists of strings.'
    )


def parse_setup(text: str) -> dict[str, Any]:
    """Return the settings in a --setup value, such as "model=X,match=strict"."""
    setup = {}
    for assignment in text.split(","):
        key, _, value = assignment.partition("=")
        setup[key.strip().replace("-", "_")] = value.strip()
    if not (set(setup) <= set(_SETUP_KEYS) and all(setup.values())):
        raise InputError(
            f"--setup must be comma-separated KEY=VALUE pairs, got {text!r}. The keys are {', '.join(_SETUP_KEYS)}."
        )
    return setup
