"""`--version`, and the choice of interpreter in scripts/find-python."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cruxlocal.core.version import VERSION

ROOT = Path(__file__).parents[1]


@pytest.fixture
def find_python(tmp_path):
    """Return a function that runs scripts/find-python with only `interpreters` (name to shell script) on PATH."""

    def run_script(interpreters, **environment):
        for name in ("bash", "dirname"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, body in interpreters.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        environment["PATH"] = str(tmp_path)
        return subprocess.run([ROOT / "scripts" / "find-python"], env=environment, capture_output=True, text=True)

    return run_script


def test_version_option_prints_version(run_cli):
    assert run_cli("--version")[:2] == (0, f"cruxlocal {VERSION}\n")


def test_pinned_python_is_preferred(find_python):
    pinned_name = "python" + (ROOT / ".python-version").read_text().strip()
    assert find_python({pinned_name: "echo pinned", "python3": "echo default"}).stdout == "pinned\n"


def test_shim_that_rejects_python_version_file_falls_back_to_its_default(find_python):
    shim = f'[ -e .python-version ] && exit 127; exec "{sys.executable}" "$@"'
    assert find_python({"python3.14": "exit 127", "python3": shim}).stdout == f"{sys.executable}\n"


def test_unsupported_python_variable_is_an_error(find_python):
    process = find_python({"old": "exit 1", "python3": "echo default"}, PYTHON="old")
    assert (process.returncode, process.stdout) == (2, "")
    assert "3.14 or later; tried old" in process.stderr
