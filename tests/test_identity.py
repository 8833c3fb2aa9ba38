"""A stored result is reused only under an equal identity, and an outdated run is never lost."""

import json
import shutil
from pathlib import Path

import pytest
from pydantic import Field
from scripted import QUESTION, ScriptedModels
from test_ray_pool import run_on_mock_pool

from cruxlocal import InputError, analyze, batch, report
from cruxlocal.analysis import sample
from cruxlocal.core.settings import Settings
from cruxlocal.inputs import task
from cruxlocal.inputs.question_list import read_questions
from cruxlocal.runs import archive, identity
from cruxlocal.runs.directory import RunDirectory
from cruxlocal.text.prompts import Prompt


class NextSettings(Settings):
    """The settings of a later release, with a new field and a new default."""

    new_field: int = 3
    max_tokens: int = Field(default=768, ge=16)


@pytest.fixture
def model_directory(get_model_directory, tmp_path):
    return shutil.copytree(get_model_directory("llama"), tmp_path / "model")


def upgrade_method(monkeypatch):
    monkeypatch.setattr(identity, "METHOD_VERSION", identity.METHOD_VERSION + 1)


def upgrade_method_prompt_and_settings(monkeypatch):
    build_prompt = sample.build_sample_prompt
    upgrade_method(monkeypatch)
    monkeypatch.setattr(task, "Settings", NextSettings)
    monkeypatch.setattr(
        sample, "build_sample_prompt", lambda *args: Prompt((f"New. {build_prompt(*args).turns[0]}",), "New:")
    )


def append_text(path, text):
    path.write_text(path.read_text() + text)


def interrupt_after_sampling(models, run_command):
    models.fail_on_stage = "propose"
    with pytest.raises(KeyboardInterrupt):
        run_command(models)


@pytest.mark.parametrize("has_output_directory", [False, True])
@pytest.mark.parametrize("change", ["version", "prompts", "chat_template", "tokenizer", "min_accuracy", "new_field"])
def test_changed_method_recomputes_and_keeps_old_run(
    change, has_output_directory, model_directory, tmp_path, monkeypatch
):
    output_directory = tmp_path / "run" if has_output_directory else None
    old_result = analyze(QUESTION, n=4, models=ScriptedModels(model_directory), out=output_directory)
    match change:
        case "version":
            upgrade_method(monkeypatch)
        case "prompts":
            monkeypatch.setattr(identity, "hash_package_files", lambda patterns: "edited")
        case "chat_template":
            append_text(model_directory / "chat_template.jinja", " ")
        case "tokenizer":
            append_text(model_directory / "tokenizer.json", " ")
        case "new_field":
            monkeypatch.setattr(
                task, "Settings", type("AddedField", (Settings,), {"__annotations__": {"x": int}, "x": 1})
            )
    models = ScriptedModels(model_directory, lambda index: f"The roof is sound. That is new view {index}.")
    if change == "min_accuracy":
        models.settings = models.settings.model_copy(update={"min_accuracy": 0.5})

    new_result = analyze(QUESTION, n=4, models=models, out=output_directory)
    assert all("new view" in rollout.text for rollout in new_result.rollouts)
    old_directory = output_directory / "previous" / "1" if output_directory else old_result.folder
    assert report(old_directory) == old_result.model_copy(update={"folder": str(old_directory)})
    assert analyze(QUESTION, n=4, models=models, out=output_directory) == new_result
    assert models.stage_prompt_counts["sample"] == 4


@pytest.mark.parametrize(
    ("field", "relative_path"),
    [
        ("prompts", "analysis/propose/from_claims.jinja"),
        ("prompts", "readers/stance.jinja"),
        ("readers", "data/probes/cases/calibration.jsonl"),
        ("readers", "data/probes/stance/prompt.jinja"),
        ("readers", "data/probes/stance/examples/memo.jsonl"),
        ("readers", "data/weights/stance.safetensors"),
    ],
)
def test_method_covers_package_file(field, relative_path, build_scripted_models, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(identity, "hash_package_files", identity.hash_package_files.__wrapped__)
    path = tmp_path / relative_path
    models = build_scripted_models()
    path.parent.mkdir(parents=True)
    path.write_text("old")
    old_method = identity.describe_method(models)
    path.write_text("new")
    assert [name for name, value in identity.describe_method(models).items() if value != old_method[name]] == [field]


@pytest.mark.parametrize("mode", ["default_directory", "output_directory", "batch"])
def test_unfinished_run_keeps_rollouts_across_upgrades(mode, build_scripted_models, tmp_path, monkeypatch):
    def run_command(models):
        if mode == "batch":
            return report(batch([QUESTION], n=4, models=models, out=tmp_path / "out").items[0].folder)
        return analyze(QUESTION, n=4, models=models, out=tmp_path / "out" if mode == "output_directory" else None)

    expected = analyze(QUESTION, n=4, models=build_scripted_models(), out=tmp_path / "reference")
    interrupt_after_sampling(build_scripted_models(), run_command)
    upgrade_method_prompt_and_settings(monkeypatch)
    interrupt_after_sampling(build_scripted_models(), run_command)
    upgrade_method(monkeypatch)
    models = build_scripted_models()
    result = run_command(models)
    assert (result.rollouts, result.cruxes) == (expected.rollouts, expected.cruxes)
    assert models.stage_prompt_counts["sample"] == 0
    assert "4 answers were sampled before the method changed" in result.notes[0]

    upgrade_method(monkeypatch)
    assert all(rollout.text.startswith("New:") for rollout in run_command(models).rollouts)


def test_shared_sampling_skips_inherited_rollouts(build_scripted_models, tmp_path, monkeypatch):
    def run_command(models):
        return batch([QUESTION, "Should we rent?"], n=4, models=models, out=tmp_path / "out")

    interrupt_after_sampling(build_scripted_models(), run_command)
    upgrade_method(monkeypatch)
    models = build_scripted_models()
    assert [item.error for item in run_command(models).items] == [None, None]
    assert models.stage_prompt_counts["sample"] == 0


def test_larger_n_samples_only_missing_rollouts(build_scripted_models, monkeypatch):
    interrupt_after_sampling(build_scripted_models(), lambda models: analyze(QUESTION, n=4, models=models))
    upgrade_method(monkeypatch)
    models = build_scripted_models()
    result = analyze(QUESTION, n=6, models=models)
    assert models.stage_prompt_counts["sample"] == 2
    assert all(f"view {index}." in rollout.text for index, rollout in enumerate(result.rollouts))


@pytest.mark.parametrize("options", [{"seed": 1}, {"temperature": 0.5}, {"background": "Old."}])
def test_other_request_does_not_inherit_rollouts(options, build_scripted_models, monkeypatch):
    interrupt_after_sampling(build_scripted_models(), lambda models: analyze(QUESTION, n=4, models=models))
    upgrade_method(monkeypatch)
    models = build_scripted_models()
    analyze(QUESTION, n=4, models=models, **options)
    assert models.stage_prompt_counts["sample"] == 4


def test_outdated_run_of_other_question_is_refused(build_scripted_models, tmp_path, monkeypatch):
    result = analyze(QUESTION, n=4, models=build_scripted_models(), out=tmp_path / "run")
    upgrade_method(monkeypatch)
    with pytest.raises(InputError, match="differs in: question"):
        analyze("Should we rent?", n=4, models=build_scripted_models(), out=tmp_path / "run")
    assert report(tmp_path / "run") == result


def test_interrupted_archive_is_completed(build_scripted_models, tmp_path, monkeypatch):
    def interrupt_write(*_):
        raise KeyboardInterrupt

    old_result = analyze(QUESTION, n=4, models=build_scripted_models(), out=tmp_path / "run")
    upgrade_method(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(archive, "write_file_atomically", interrupt_write)
        analyze(QUESTION, n=4, models=build_scripted_models(), out=tmp_path / "run")
    analyze(QUESTION, n=4, models=build_scripted_models(), out=tmp_path / "run")
    (archive_directory,) = (tmp_path / "run" / "previous").iterdir()
    assert report(archive_directory).cost == old_result.cost


def test_batch_run_name_ignores_new_setting_at_default(monkeypatch):
    def get_name():
        return read_questions([QUESTION], (), {"max_tokens": 100}).questions[0].name

    old_name = get_name()
    monkeypatch.setattr(task, "Settings", NextSettings)
    assert get_name() == old_name


def test_cluster_driver_archives_outdated_run(build_scripted_models, tmp_path, monkeypatch):
    models = build_scripted_models()
    monkeypatch.setattr("cruxlocal.batching.replica.Models", lambda settings: models)
    ((_, old_result),) = run_on_mock_pool([QUESTION], tmp_path)
    upgrade_method(monkeypatch)
    ((_, new_result),) = run_on_mock_pool([QUESTION], tmp_path)
    run_directory = Path(new_result.folder)
    assert models.stage_prompt_counts["sample"] == 12
    assert report(run_directory / "previous" / "1").cost == old_result.cost
    assert RunDirectory(run_directory).load_total_cost() == new_result.cost
    assert json.loads((run_directory / "run.json").read_text())["method"]["version"] == identity.METHOD_VERSION
