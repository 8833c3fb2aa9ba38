"""The SQLite cache of model calls, and its reader for the `work/STAGE.json` files of version 0.1.0."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cruxlocal import InputError
from cruxlocal.batching.replica import pack_run_files, unpack_run_files
from cruxlocal.results.analysis import Cost
from cruxlocal.runs.call_cache import CallCache
from cruxlocal.runs.directory import RunDirectory

RELEASED_RUN_DIRECTORY = Path(__file__).parent / "data" / "0.1.0" / "finished-run"
DATABASE_PATH = Path("work/calls.sqlite")


def test_outputs_keep_insertion_order_and_costs_accumulate(tmp_path):
    cache = CallCache(tmp_path)
    cache.save_outputs("sample", {"z": {"text": "\ud800"}, "a": [0.5]}, Cost(prompt_tokens=3))
    cache.save_outputs("sample", {"m": None}, Cost(prompt_tokens=4))
    cache.save_outputs("merge", {"a": 1}, Cost(prompt_tokens=5))
    assert list(cache.load_outputs("sample").items()) == [("z", {"text": "\ud800"}), ("a", [0.5]), ("m", None)]
    assert cache.load_outputs("sample", ["a", "absent"]) == {"a": [0.5]}
    assert cache.load_stage_costs() == {"merge": Cost(prompt_tokens=5), "sample": Cost(prompt_tokens=7)}


def test_released_json_files_are_read_and_never_written(tmp_path):
    run = RunDirectory(shutil.copytree(RELEASED_RUN_DIRECTORY, tmp_path / "run"))
    legacy_path = run.path / "work" / "propose.json"
    legacy_bytes = legacy_path.read_bytes()
    legacy_stage = json.loads(legacy_bytes)
    legacy_cost = Cost(**legacy_stage["cost"])
    first_key, first_output = next(iter(legacy_stage["items"].items()))
    assert run.load_stage_outputs("propose") == (legacy_stage["items"], legacy_cost)
    assert run.load_total_cost() == run.load_result().cost
    assert not (run.path / DATABASE_PATH).exists()

    run.call_cache.save_outputs("propose", {"new": 1}, Cost(prompt_tokens=1))
    assert run.call_cache.load_outputs("propose", [first_key, "new"]) == {first_key: first_output, "new": 1}
    assert run.load_stage_outputs("propose")[1] == legacy_cost + Cost(prompt_tokens=1)
    assert legacy_path.read_bytes() == legacy_bytes


def test_full_database_keeps_committed_outputs(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def connect_with_page_limit(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute("PRAGMA max_page_count = 4").fetchall()
        return connection

    cache = CallCache(tmp_path)
    cache.save_outputs("sample", {"old": 1}, Cost())
    monkeypatch.setattr(sqlite3, "connect", connect_with_page_limit)
    with pytest.raises(InputError, match=r"calls\.sqlite: database or disk is full"):
        cache.save_outputs("sample", {"small": 2, "large": "x" * 100_000}, Cost())
    assert cache.load_outputs("sample") == {"old": 1}


def test_corrupt_database_is_reported(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / DATABASE_PATH).write_text("not a database" * 100)
    with pytest.raises(InputError, match=r"calls\.sqlite is damaged"):
        CallCache(tmp_path).load_outputs("sample")


def test_packed_files_exclude_interrupted_transaction(tmp_path):
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    CallCache(source_directory).save_outputs("sample", {"committed": 1}, Cost())
    with closing(sqlite3.connect(source_directory / DATABASE_PATH)) as connection:
        connection.execute("PRAGMA cache_size = 1")  # Uncommitted pages spill into the database file.
        rows = [(str(index), json.dumps("x" * 4000)) for index in range(100)]
        connection.executemany("INSERT INTO model_calls VALUES ('sample', ?, ?, NULL)", rows)
        interrupted_directory = shutil.copytree(source_directory, tmp_path / "interrupted")
    unpack_run_files(pack_run_files(interrupted_directory), tmp_path / "replica")
    assert (tmp_path / "replica" / DATABASE_PATH).read_bytes() == (source_directory / DATABASE_PATH).read_bytes()
    assert CallCache(tmp_path / "replica").load_outputs("sample") == {"committed": 1}
