"""The evaluation commands on scripted models, and the GPU check's workload on a tiny random checkpoint."""

import importlib
import json
from pathlib import Path

import pytest
from scripted import QUESTION, append_verdict, build_answer
from tiny import VOCABULARY_SIZE
from typer.testing import CliRunner

import cruxlocal


@pytest.fixture(autouse=True)
def add_scripts_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")


@pytest.fixture
def run_evaluation(monkeypatch, build_scripted_models, tmp_path):
    """Return a function that runs a command of evaluate.py on a file of `rows`, and returns its stdout."""
    evaluate = importlib.import_module("evaluate")
    models = build_scripted_models()
    monkeypatch.setattr(evaluate, "load_models", lambda *_, **__: models)

    def run_command(command, rows, *options):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        result = CliRunner().invoke(evaluate.app, [command, str(path), *map(str, options)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return " ".join(result.stdout.split())

    return run_command


def test_cases_writes_selected_results_and_resumes(run_evaluation, tmp_path):
    crux = {"question": "Is the roof sound?", "keywords": ["roof"], "decisive": True}
    case = {
        "question": QUESTION,
        "answers": [append_verdict(build_answer(index)) for index in range(8)],
        "conclusions": ["yes", "no"] * 4,
        "cruxes": [crux | {"stances": ["yes", "no"] * 4, "quotes": ["The roof is"] * 8}],
    }
    arguments = "cases", [case | {"id": case_id} for case_id in "abc"], "--out", tmp_path / "out", "--ids", "a", "c"
    assert "planted cruxes found 1.00 (0.34 to 1.00) 2 of 2" in run_evaluation(*arguments)
    assert sorted(path.name for path in (tmp_path / "out").glob("*.json")) == ["a.json", "c.json"]
    first_result = json.loads((tmp_path / "out/a.json").read_text())
    run_evaluation(*arguments)
    assert json.loads((tmp_path / "out/a.json").read_text()) == first_result


def test_kinds_counts_correct_labels(run_evaluation):
    rows = [{"question": QUESTION, "kind": "yes-no"}, {"question": "How many?", "kind": "open"}]
    assert run_evaluation("kinds", rows).startswith("all kinds 0.50")


def test_stances_reads_each_passage_alone(run_evaluation):
    passages = {"yes": "The roof is sound.", "no": "The roof is not sound.", "silent": "The price is fair."}
    rows = [{"passage": text, "question": "Is the roof sound?", "label": label} for label, text in passages.items()]
    assert run_evaluation("stances", rows).startswith("balanced accuracy 1.00")


def test_verdicts_compares_figures_and_conclusions(run_evaluation):
    row = {"question": QUESTION, "conclusion": "no", "probability": None, "number": None}
    rows = [
        row | {"kind": "yes_no", "text": "Do not buy it."},
        row | {"kind": "forecast", "text": "Probability: 20%", "probability": 0.2},
        row | {"kind": "number", "text": "Verdict: 3 weeks", "number": 3},
        row | {"kind": "number", "text": "Verdict: 4 weeks", "number": 3},
    ]
    assert "all kinds 0.75" in run_evaluation("verdicts", rows)


def test_flips_moves_the_deciding_fact_first(run_evaluation, tmp_path):
    facts = ["Is the cellar dry?", "Is the roof sound?", "Is the price fair?"]
    rows = [{"id": "a", "question": QUESTION, "background": "It is old.", "facts": facts, "deciding": 0}]
    assert "deciding fact is ranked first 1.00" in run_evaluation("flips", rows, "--out", tmp_path / "out")


@pytest.mark.slow
def test_gpu_check_analysis_runs_on_random_weights(get_model_directory):
    gpu_check = importlib.import_module("benchmark.gpu_check")
    models = cruxlocal.load(
        model=get_model_directory("talker"), reranker="generator", min_accuracy=0, calibration_examples=100
    )
    result = gpu_check.analyze_with_random_weights(models, n=2, max_tokens=16)
    assert result.questions_read > 0


def test_benchmark_workload_prefills_each_answer_once(build_engine):
    engine = build_engine("llama")
    workload_module = importlib.import_module("benchmark.workload")
    workload = workload_module.Workload(2, answer_tokens=30, question_count=3, vocabulary_size=VOCABULARY_SIZE)
    workload.read_answers(engine)
    assert engine.usage.computed_tokens == 300 + 2 * (30 + 1 + 3 * workload.question_tokens)
