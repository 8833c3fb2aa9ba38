"""The Ray pool, on a two-node loopback cluster and on a mock."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from scripted import QUESTION

import cruxlocal
from cruxlocal.batching.ray_pool import RayPool
from cruxlocal.core.settings import ModelSettings
from cruxlocal.inputs.question_list import read_questions


def test_killed_node_leaves_one_result_per_question(get_model_directory, tiny_cases_directory, tmp_path):
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory() as short_directory:  # Ray's socket paths must be short
        process = subprocess.run(
            [sys.executable, Path(__file__).with_name("two_nodes.py"), get_model_directory("talker"), tmp_path / "out"],
            env=os.environ
            | {"PYTHONPATH": str(tiny_cases_directory)}
            | {"RAY_TMPDIR": short_directory, "TMPDIR": short_directory, "XDG_CACHE_HOME": str(tmp_path)},
            stdout=subprocess.PIPE,
            check=True,
            timeout=300,
        )
    output = json.loads(process.stdout.splitlines()[-1])
    questions = [f"Will it rain on day {day}?" for day in range(1, 7)]
    assert [item["error"] for item in output["items"]] == [None] * 6
    assert [cruxlocal.report(item["folder"]).question for item in output["items"]] == questions
    assert len(list(tmp_path.glob("out/runs/*/result.json"))) == 6
    assert sorted(note.rpartition(": ")[2] for note in output["notes"] if " of 6" in note) == questions
    assert any("replica was lost" in note for note in output["notes"])
    assert {address.removeprefix("::ffff:") for address in output["addresses"]} == {"127.0.0.1"}


class MockRayError(Exception):
    pass


class MockRay:
    """The subset of Ray that `RayPool` uses. A remote call runs lazily, in `get`."""

    exceptions = SimpleNamespace(RayError=MockRayError)

    def nodes(self):
        return [{"Alive": True, "Resources": self.cluster_resources()}] * 2

    def cluster_resources(self):
        return {"CPU": 4}

    def remote(self, actor_class):
        def wrap_method(method):
            return SimpleNamespace(remote=lambda *args: partial(method, *args))

        def start_actor():
            actor = actor_class()
            return SimpleNamespace(
                load_models=wrap_method(actor.load_models), run_questions=wrap_method(actor.run_questions)
            )

        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=start_actor))

    def wait(self, calls, timeout):
        return calls[:1], calls[1:]

    def get(self, call):
        try:
            return call()
        except KeyboardInterrupt:
            raise MockRayError("Killed.") from None

    def kill(self, replica):
        replica.run_questions = None


def run_on_mock_pool(rows, runs_directory, **settings):
    questions = list(read_questions(rows, (), {"n": 6}).questions.values())
    outcomes = RayPool(MockRay()).run_questions(
        questions, ModelSettings(**settings), runs_directory, cruxlocal.Progress()
    )
    return [(question.task.background, result) for question, result in outcomes]


def test_crashing_question_fails_alone_and_rerun_reuses_driver_files(build_scripted_models, tmp_path, monkeypatch):
    models = build_scripted_models()
    models.fail_on = "House 3"
    monkeypatch.setattr("cruxlocal.batching.replica.Models", lambda settings: models)
    rows = [{"question": QUESTION, "background": f"House {index}"} for index in range(8)]
    outcomes = run_on_mock_pool(rows, tmp_path)
    assert sorted(name for name, _ in outcomes) == [row["background"] for row in rows]
    assert [(name, result) for name, result in outcomes if isinstance(result, str)] == [
        ("House 3", "3 replicas died on this question. Killed.")
    ]
    models.fail_on = None
    models.stage_prompt_counts.clear()
    assert all(result.cruxes for _, result in run_on_mock_pool(rows, tmp_path))
    assert models.stage_prompt_counts["sample"] == 6


def test_cluster_without_models_raises_model_error(tmp_path):
    with pytest.raises(cruxlocal.ModelError, match="lacks nobody/absent"):
        run_on_mock_pool(["Go?"], tmp_path, model="nobody/absent", reranker="generator", offline=True)


def test_missing_ray_extra_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with pytest.raises(cruxlocal.InputError, match=r"pip install 'cruxlocal\[ray\]'"):
        cruxlocal.batch(["Go?"], out=tmp_path / "out", ray="127.0.0.1:6379")
