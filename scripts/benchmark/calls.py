"""Each command on a small and a large input."""

import difflib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import cruxlocal
from benchmark.workload import build_questions
from cruxlocal import decisions, dial, probe

GERMAN_ANSWERS = [
    "Ja. Das Dach ist dicht und wurde erst kürzlich erneuert. Der Preis liegt unter dem Marktwert.",
    "Nein. Das Dach ist undicht und muss bald erneuert werden. Der Preis liegt unter dem Marktwert.",
    "Ja, kaufen Sie. Das Dach ist in gutem Zustand. Die Lage ist ruhig.",
    "Nein, lieber nicht. Durch das Dach dringt Wasser ein. Die Lage ist ruhig.",
]
RESOURCES = "room", "desk", "van", "locker", "laptop", "ticket"
TOOLS = [
    {
        "name": f"{verb}_{resource}",
        "description": f"{verb} a {resource}",
        "parameters": {"required": [resource, "date"]},
    }
    for verb in ("reserve", "inspect")
    for resource in RESOURCES
]


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., object]
    arguments: dict[str, Any]
    command: list[str]
    tool: str | None = None


def _write_input_file(name: str, text: str) -> str:
    Path(name).write_text(text, "utf-8")
    return name


def iter_calls(long_input: dict[str, Any] | None) -> Iterator[Call]:
    """Yield each call, after writing its inputs to the working directory. Later calls use what earlier ones stored."""
    yield from _iter_analysis_calls(long_input)
    yield from _iter_asking_calls()
    yield from _iter_probe_calls()
    yield from _iter_decision_calls()


def _iter_analysis_calls(long_input: dict[str, Any] | None) -> Iterator[Call]:
    rows = {"4 German answers": {"question": "Sollten wir das Haus kaufen?", "answers": GERMAN_ANSWERS}}
    for size, row in (
        rows | ({f"{len(long_input['answers'])} long answers": long_input} if long_input else {})
    ).items():
        command = [
            "analyze",
            str(row["question"]),
            "--answers",
            _write_input_file(f"{size}.json", json.dumps(row["answers"])),
        ]
        yield Call(f"analyze, {size}", cruxlocal.analyze, row, command, "analyze")
    for count in (10, 150):
        command = ["merge", _write_input_file(f"{count}.txt", "\n".join(build_questions(count)))]
        yield Call(f"merge, {count} questions", cruxlocal.merge, {"questions": build_questions(count)}, command)
    for count in (10, 5000):
        file = _write_input_file(
            f"{count}.csv", "question\n" + "".join(f"Will order {i} ship?\n" for i in range(count))
        )
        run_dry_batch = partial(cruxlocal.batch, file, dry_run=True)
        yield Call(f"batch --dry-run, {count} rows", run_dry_batch, {}, ["batch", file, "--dry-run"])
    yield Call("pull, cached", lambda models: cruxlocal.pull(), {}, ["pull"])


def _iter_asking_calls() -> Iterator[Call]:
    source = Path(difflib.__file__).with_name("sched.py").read_text("utf-8").splitlines(keepends=True)
    diff = "".join(difflib.unified_diff([], source[26:100], "a/sched.py", "b/sched.py"))
    short_answer = "I sorted the list by surname. Entries without an address were dropped. It is saved as CSV."
    for size, answer, request in (
        ("3 sentences", short_answer, "Tidy the list"),
        ("a 74-line diff", diff, "Add a scheduler"),
    ):
        command = ["detect", _write_input_file(f"{size}.txt", answer), "--request", request]
        yield Call(f"detect, {size}", cruxlocal.detect, {"answer": answer, "request": request}, command, "detect")
    for size, tools in (("1 tool", TOOLS[:1]), ("12 tools", TOOLS)):
        cli_arguments = ["--tools", _write_input_file(f"{size}.json", json.dumps(tools)), "Reserve a room"]
        tool_arguments = {"tools": tools}
        yield Call(
            f"triage, {size}",
            cruxlocal.triage,
            tool_arguments | {"request": cli_arguments[2]},
            ["triage", *cli_arguments],
            "triage",
        )
        yield Call(
            f"gate, {size}",
            cruxlocal.gate,
            tool_arguments | {"action": cli_arguments[2]},
            ["gate", *cli_arguments],
            "gate",
        )
    yield Call("gate, stopped by a rule", cruxlocal.gate, {"action": "rm -rf build"}, ["gate", "rm -rf build"], "gate")
    for options in (RESOURCES[:2], [str(tool["description"]) for tool in TOOLS]):
        question = "What should a new colleague get first?"
        arguments = {"question": question, "options": options}
        yield Call(f"choose, {len(options)} options", cruxlocal.choose, arguments, ["choose", question, *options])


def _iter_probe_calls() -> Iterator[Call]:
    read_arguments = {"probe": "ask_or_act", "text": "Réserve-moi une table"}
    yield Call("probe read, French", probe.read, read_arguments, ["probe", "read", *read_arguments.values()])
    for verb in ("Reserve", "Inspect"):
        lines = (f"{verb} {resource} 4 for 2 May,act\n{verb} the {resource},ask\n" for resource in RESOURCES)
        _write_input_file(f"{verb}.csv", "request,label\n" + "".join(lines))
    command = ["probe", "fit", "ask_or_act", "--data", "Reserve.csv", "--out", "fitted"]
    yield Call("probe fit, 12 rows", partial(probe.fit, "ask_or_act", data="Reserve.csv", out="fitted"), {}, command)
    command = ["probe", "eval", "fitted", "--data", "Inspect.csv"]
    yield Call("probe eval, 12 rows", partial(probe.eval, "fitted", data="Inspect.csv"), {}, command)
    command = ["dial", "find", "--data", "Reserve.csv", "--out", "dial"]
    yield Call("dial find, 12 rows", partial(dial.find, data="Reserve.csv", out="dial"), {}, command)


def _iter_decision_calls() -> Iterator[Call]:
    question = "Which day should the van be inspected on?"
    for count in (1, 300):
        for resource, number in product(RESOURCES, range(count)):
            if count == 1 or number:
                decisions.record(f"When is {resource} {number} to be inspected?", "Monday")
        size = f"{count * len(RESOURCES)} decisions"
        command = ["decisions", "recall", question]
        yield Call(f"decisions recall, {size}", decisions.recall, {"question": question}, command, "recall_decision")
        yield Call(f"decisions list, {size}", lambda models: decisions.list(), {}, ["decisions", "list"])
