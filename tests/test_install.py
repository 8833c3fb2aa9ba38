"""Installing the package from a wheel or a git URL, and running it outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_command(*arguments, **options):
    return subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def run_pip(action, *arguments):
    run_command(
        sys.executable, "-m", "pip", action, "-q", "--no-index", "--no-deps", "--no-build-isolation", *arguments
    )


def list_package_files(package):
    paths = [Path(directory, name) for directory, _, names in os.walk(package, followlinks=True) for name in names]
    return {path.relative_to(package) for path in paths if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a copy of the source tree, so that a stale build directory cannot supply files that the wheel lacks."""
    source_directory = tmp_path_factory.mktemp("source")
    for name in ("cruxlocal", "probes", "weights"):
        shutil.copytree(
            ROOT / name, source_directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    for action in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
        run_command("git", "-c", "user.name=test", "-c", "user.email=test@example.org", *action, cwd=source_directory)
    return source_directory


def test_git_url_installs_every_file(source, tmp_path):
    run_pip("install", "--no-compile", "--target", tmp_path, f"git+{source.as_uri()}")
    assert list_package_files(tmp_path / "cruxlocal") == list_package_files(source / "cruxlocal")


def test_installed_wheel_runs_analysis_and_shell_completion(
    source, get_model_directory, tiny_cases_directory, tmp_path
):
    run_pip("wheel", "--wheel-dir", tmp_path, source)
    run_pip("install", "--no-compile", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    assert list_package_files(tmp_path / "site" / "cruxlocal") == list_package_files(source / "cruxlocal")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(tiny_cases_directory)]),
        "XDG_CACHE_HOME": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }

    def run_installed(*arguments, **variables):
        return run_command(sys.executable, *arguments, env=environment | variables, cwd=tmp_path)

    assert run_installed("-c", "import cruxlocal; print(cruxlocal.__file__)").startswith(str(tmp_path / "site"))
    script = tmp_path / "site" / "bin" / "cruxlocal"
    model_arguments = (
        "--model",
        get_model_directory("talker"),
        "--reranker",
        "generator",
        "--min-accuracy",
        0,
        "--calibration-examples",
        100,
    )
    stdout = run_installed(
        script, "analyze", "Will it rain?", "-n", 2, "--max-tokens", 16, "--out", "run", "--json", *model_arguments
    )
    assert {reader["recipe"] for reader in json.loads(stdout)["readers"]} >= {
        "answer_stance",
        "question_kind",
        "same_question",
    }

    for command_line, expected_completion in (("cruxlocal ba", "batch"), ("cruxlocal batch --dr", "--dry-run")):
        completion_variables = {
            "_CRUXLOCAL_COMPLETE": "complete_bash",
            "COMP_WORDS": command_line,
            "COMP_CWORD": str(command_line.count(" ")),
        }
        assert run_installed(script, **completion_variables).split() == [expected_completion]
