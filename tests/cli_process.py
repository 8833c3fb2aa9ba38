"""Helpers that run the CLI in a subprocess."""

import json
import os
import subprocess
import sys

CLI_COMMAND = [sys.executable, "-m", "cruxlocal"]


def build_environment(root_directory):
    """Return an environment that confines a subprocess to `root_directory`, since fixtures do not apply to it."""
    overrides = {f"XDG_{kind}_HOME": str(root_directory / kind.lower()) for kind in ("DATA", "CACHE", "CONFIG")}
    overrides["CRUXLOCAL_RECORD"] = str(root_directory / "data" / "decisions.sqlite")
    overrides["CRUXLOCAL_MODEL"] = str(root_directory / "no-model")
    return os.environ | overrides


def run_cli_process(root_directory, *arguments, **subprocess_options):
    """Return the exit status, the parsed `--json` output, and the names of the imported modules."""
    command = [sys.executable, "-X", "importtime", "-m", "cruxlocal", *map(str, arguments), "--json"]
    environment = build_environment(root_directory)
    process = subprocess.run(command, capture_output=True, text=True, env=environment, **subprocess_options)
    return process.returncode, json.loads(process.stdout), parse_imported_modules(process.stderr)


def parse_imported_modules(importtime_log):
    return {line.rpartition("|")[2].strip() for line in importtime_log.splitlines()}
