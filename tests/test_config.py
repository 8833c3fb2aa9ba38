import json
import subprocess
import sys

import pytest
from scripted import QUESTION

import cruxlocal


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "config").mkdir()
    return tmp_path / "config" / "config.toml"


def test_option_overrides_environment_which_overrides_file(run_cli, use_scripted_models, config_path, monkeypatch):
    config_path.write_text("\ufeffn = 4\r\nseed = 1\r\nmax-tokens = 64\r\nflip = true\r\n")
    monkeypatch.setenv("CRUXLOCAL_SEED", "2")
    monkeypatch.setenv("CRUXLOCAL_N", "5")
    settings = json.loads(run_cli("analyze", QUESTION, "-n", 6, "--no-flip", "--json")[1])["settings"]
    assert [settings[name] for name in ("n", "seed", "max_tokens", "flip", "match")] == [6, 2, 64, False, "resolution"]


def test_python_api_reads_configuration(tmp_path, monkeypatch, build_scripted_models):
    (tmp_path / "site.toml").write_text('offline = true\nprecision = "4bit"\nn = 30')
    monkeypatch.setenv("CRUXLOCAL_CONFIG", str(tmp_path / "site.toml"))
    settings = cruxlocal.load(precision="8bit").settings
    assert (settings.offline, settings.precision) == (True, "8bit")
    assert len(cruxlocal.analyze(QUESTION, answers=["Buy it."] * 2, models=build_scripted_models()).rollouts) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [("ofline = true", "sets ofline"), ("precision = 4bit", "not TOML"), ("n = 1", "config.toml: n cannot be 1")],
)
def test_invalid_config_file_error_names_cause(config_path, text, cause):
    config_path.write_text(text)
    with pytest.raises(cruxlocal.InputError, match=cause):
        cruxlocal.analyze("Go?")


@pytest.mark.parametrize(("name", "cause"), [("OFFLINE", "In CRUXLOCAL_OFFLINE"), ("CONFIG", "Cannot read perhaps")])
def test_invalid_environment_variable_error_names_source(monkeypatch, name, cause):
    monkeypatch.setenv(f"CRUXLOCAL_{name}", "perhaps")
    with pytest.raises(cruxlocal.InputError, match=cause):
        cruxlocal.load()


def test_empty_and_overridden_values_are_not_validated(config_path, monkeypatch):
    config_path.write_text('precision = "4bit"\noffline = "perhaps"')
    monkeypatch.setenv("CRUXLOCAL_PRECISION", "")
    monkeypatch.setenv("CRUXLOCAL_OFFLINE", "1")
    monkeypatch.setenv("CRUXLOCAL_MIN_ACCURACY", "high")
    monkeypatch.setenv("CRUXLOCAL_MODEL", "123")
    settings = cruxlocal.load(min_accuracy=0).settings
    assert (settings.precision, settings.offline, settings.min_accuracy, settings.model) == ("4bit", True, 0, "123")


def test_cli_import_does_not_import_pydantic_settings():
    code = "import sys, cruxlocal.cli.main; sys.exit('pydantic_settings' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
