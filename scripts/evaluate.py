"""The measurements in docs/accuracy.md. Every FILE is JSON Lines."""

import json
import math
import resource
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
import typer

import cruxlocal
from cruxlocal import Crux, Progress
from cruxlocal.analysis.answer_format import AnswerFormat
from cruxlocal.analysis.conclude import build_conclusion_prompt, read_excerpt_conclusions
from cruxlocal.analysis.flip import MAX_TESTED_ROLLOUTS, run_flip_test
from cruxlocal.analysis.model_calls import ModelCalls
from cruxlocal.analysis.runner import open_job
from cruxlocal.analysis.sample import build_sample_prompt, sample_rollouts
from cruxlocal.core import stats
from cruxlocal.core.progress import ignore_progress
from cruxlocal.core.settings import Precision, Settings
from cruxlocal.core.types import Estimate
from cruxlocal.inputs.task import Task
from cruxlocal.inputs.text_files import read_lines
from cruxlocal.models.models import Models
from cruxlocal.readers.rows import Row, SentenceIndex
from cruxlocal.results.analysis import Stance
from cruxlocal.studies.synthetic_cases import CASES_DIRECTORY, SyntheticCase, score_cases
from cruxlocal.text.prompts import Prompt

app = typer.Typer(help=__doc__, pretty_exceptions_enable=False)

FLIP_DIRECTORY = Path("build/evaluation")
PASSAGE_MAIN_QUESTION = "What do you know about this subject?"  # a passage answers no question of its own


@cache
def load_models(model: str | None = None, reranker: str | None = None, precision: Precision | None = None) -> Models:
    return cruxlocal.load(model=model, reranker=reranker, precision=precision)


def load_analysis_models(model: str | None, precision: Precision | None) -> Models:
    return load_models(model, precision=precision).get_analysis_models()


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_lines(path)]


def print_estimate(name: str, estimate: Estimate, note: str = "") -> None:
    print(f"{name:<44}{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f}) {note}", flush=True)


def print_proportion(name: str, outcomes: Sequence[bool]) -> None:
    if outcomes:
        estimate = stats.estimate_proportion(sum(outcomes), len(outcomes))
        print_estimate(name, estimate, f"{sum(outcomes)} of {len(outcomes)}")


@app.command("cases", context_settings={"allow_extra_args": True})
def evaluate_cases(
    context: typer.Context,
    file: Path,
    output_directory: Annotated[Path, typer.Option("--out", help="Receives ID.json, and the run directories.")],
    ids: Annotated[list[str] | None, typer.Option(help="Only these case ids, separated by spaces.")] = None,
    model: str | None = None,
    precision: Precision | None = None,
) -> None:
    """Analyse rows as in probes/planted/cases.jsonl, and score those with `cruxes`. The same command resumes."""
    rows_by_id = {row["id"]: row for row in read_rows(file)}
    case_ids = [*(ids or []), *context.args] or list(rows_by_id)
    if unknown_ids := [case_id for case_id in case_ids if case_id not in rows_by_id]:
        raise typer.BadParameter(f"{file} has no row with id {unknown_ids[0]!r}.", param_hint="--ids")
    models = load_analysis_models(model, precision)
    cases = []
    results = []
    for case_id in case_ids:
        row = rows_by_id[case_id]
        run_directory = output_directory / "runs" / case_id
        result = cruxlocal.analyze(row["question"], answers=row["answers"], out=run_directory, models=models)
        (output_directory / f"{case_id}.json").write_text(json.dumps(result.model_dump(mode="json"), indent=1) + "\n")
        stage_seconds = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in result.cost.seconds.items())
        peak_rss_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux reports KiB
        print(
            f"{case_id}: {len(result.cruxes)} cruxes in {sum(result.cost.seconds.values()):.1f} s ({stage_seconds}), "
            f"peak RSS {peak_rss_gib:.1f} GiB",
            flush=True,
        )
        if "cruxes" in row:
            cases.append(SyntheticCase.model_validate(row))
            results.append(result)
    for name, count in score_cases(cases, results).items():
        print_estimate(name, stats.estimate_proportion(count.hits, count.total), f"{count.hits} of {count.total}")


@app.command("kinds")
def evaluate_question_kinds(file: Path, model: str | None = None, precision: Precision | None = None) -> None:
    """Classify rows with `question` and `kind`: yes-no, forecast, choice, number or open."""
    rows = read_rows(file)
    reader = load_analysis_models(model, precision).get_question_kind_reader(Progress())
    probabilities = reader.read_probabilities([(row["question"], "") for row in rows])
    outcomes_by_kind = defaultdict(list)
    for row, label_index in zip(rows, probabilities.argmax(axis=1), strict=True):
        is_correct = reader.recipe.labels[label_index] == row["kind"].replace("-", "_")
        outcomes_by_kind["all kinds"].append(is_correct)
        outcomes_by_kind[row["kind"]].append(is_correct)
    for kind, outcomes in outcomes_by_kind.items():
        print_proportion(kind, outcomes)


@app.command("stances")
def evaluate_stances(
    file: Path,
    row_count: Annotated[int, typer.Option("--rows", help="The size of a seeded sample.")] = 150,
    model: str | None = None,
    precision: Precision | None = None,
) -> None:
    """Read each `passage` as the only answer to `question`. A `label` other than yes or no means silent."""
    all_rows = read_rows(file)
    rows = [all_rows[index] for index in np.random.default_rng(0).permutation(len(all_rows))[:row_count]]
    readers = load_analysis_models(model, precision).get_answer_readers(Progress())
    passages = [row["passage"] for row in rows]
    stances = get_args(Stance)
    expected = np.array([stances.index(row["label"] if row["label"] in stances else "silent") for row in rows])
    predicted = np.zeros_like(expected)
    with readers.cache_answers(PASSAGE_MAIN_QUESTION, passages):
        readings = readers.read_sentences(PASSAGE_MAIN_QUESTION, passages, ignore_progress)
        pairs = [(row["passage"], row["question"]) for row in rows]
        cells = readers.read_cells(PASSAGE_MAIN_QUESTION, pairs, ignore_progress)
    for index, (row, reading, cell) in enumerate(zip(rows, readings, cells, strict=True)):
        one_answer_row = Row(row["question"], [cell], SentenceIndex([reading]))
        predicted[index] = readers.scorer.stance.predict_probabilities(one_answer_row).argmax()
    print_estimate("balanced accuracy", stats.estimate_balanced_accuracy(expected, predicted, passages))
    for index, stance in enumerate(stances):
        print_proportion(f"recall of {stance}", (predicted[expected == index] == index).tolist())


@app.command("verdicts")
def evaluate_verdicts(
    file: Annotated[Path, typer.Argument()] = CASES_DIRECTORY / "verdicts.jsonl",
    model: str | None = None,
    precision: Precision | None = None,
) -> None:
    """Read the conclusion, probability or number of each row's `text`, and print the misread rows."""
    models = load_analysis_models(model, precision)
    generator = models.generator

    def generate_replies(prompts: Sequence[Prompt], grammar: str, max_tokens: int) -> list[str]:
        requests = generator.build_greedy_requests(prompts, [grammar] * len(prompts), max_tokens)
        return [reply.text for reply in models.generate_stage_completions("conclude", requests, ignore_progress)]

    rows = read_rows(file)
    formats = [build_answer_format(row) for row in rows]
    prompts = [build_conclusion_prompt(row["question"], x, row["text"]) for row, x in zip(rows, formats, strict=True)]
    outcomes_by_kind = defaultdict(list)
    with generator.acquire_engine() as engine, engine.enable_prefix_caching(generator.chat.encode_prompts(prompts)):
        for row, answer_format in zip(rows, formats, strict=True):
            [fields] = read_excerpt_conclusions(row["question"], answer_format, [row["text"]], generate_replies)
            is_correct = is_correct_verdict(row, fields)
            outcomes_by_kind["all kinds"].append(is_correct)
            outcomes_by_kind[row["kind"]].append(is_correct)
            if not is_correct:
                print(f"Misread as {fields}: {row['text']!r}", flush=True)
    for kind, outcomes in outcomes_by_kind.items():
        print_proportion(kind, outcomes)


def build_answer_format(row: dict[str, Any]) -> AnswerFormat:
    if row["kind"] in ("yes_no", "forecast"):
        return AnswerFormat("yes-no", is_forecast=row["kind"] == "forecast")
    return AnswerFormat(row["kind"], tuple(row.get("options", ())))


def is_correct_verdict(row: dict[str, Any], fields: dict[str, Any]) -> bool:
    """Return whether `fields` has the labelled figure of `row` or, if it has none, its labelled conclusion."""
    for name in ("probability", "number"):
        if row[name] is not None:
            return math.isclose(fields.get(name, math.nan), row[name])
    return bool(fields.get("conclusion") == row["conclusion"] and "probability" not in fields)


@app.command("flips")
def evaluate_flips(
    file: Annotated[Path, typer.Argument()] = CASES_DIRECTORY / "deciding.jsonl",
    output_directory: Annotated[Path, typer.Option("--out", help="Receives the run directories.")] = FLIP_DIRECTORY,
    row_count: Annotated[int, typer.Option("--rows")] = 10,
    rollout_count: Annotated[int, typer.Option("-n")] = MAX_TESTED_ROLLOUTS,
    max_tokens: int = 512,
    model: str | None = None,
    precision: Precision | None = None,
) -> None:
    """Count how often the one deciding fact of three has the largest shift, and how often it is ranked first."""
    models = load_analysis_models(model, precision)
    settings = Settings(n=rollout_count, max_tokens=max_tokens, flip=True)
    answer_format = AnswerFormat("yes-no")
    has_largest_shift = []
    is_ranked_first = []
    for row in read_rows(file)[:row_count]:
        task = Task(question=row["question"], background=row["background"])
        deciding_fact = row["facts"][row["deciding"]]
        # The deciding fact is last, so it is ranked first only if the flip test moves it.
        facts = sorted(row["facts"], key=deciding_fact.__eq__)
        with open_job(task, settings, models, output_directory / f"{row['id']}-flip", Progress()) as job:
            calls = ModelCalls(job)
            cruxes = run_flip_test(
                task.question,
                [Crux(question=fact, stances=[], quotes=[], split_pairs=0) for fact in facts],
                sample_rollouts(task, settings, answer_format, models.generator.chat, calls.sample_completions, []),
                partial(build_sample_prompt, task, settings, answer_format),
                calls.bind_generate("facts"),
                calls.read_yes_probabilities,
            )
        shifts = {crux.question: crux.flip.effect.difference.value for crux in cruxes if crux.flip}
        deciding_shift = shifts.pop(deciding_fact)
        has_largest_shift.append(abs(deciding_shift) > max(map(abs, shifts.values())))
        is_ranked_first.append(cruxes[0].question == deciding_fact)
        other_shifts = " ".join(f"{shift:+.2f}" for shift in shifts.values())
        print(f"{row['id']}: deciding fact {deciding_shift:+.2f}, others {other_shifts}", flush=True)
    print_proportion("deciding fact has the largest shift", has_largest_shift)
    print_proportion("deciding fact is ranked first", is_ranked_first)


@app.command("merging")
def evaluate_merging(
    file: Annotated[Path, typer.Argument()] = CASES_DIRECTORY / "rewordings.jsonl",
    near_misses: Annotated[Path | None, typer.Argument(help="Rows with distinct questions `a` and `b`.")] = None,
    model: str | None = None,
    reranker: str | None = None,
    precision: Precision | None = None,
) -> None:
    """Merge each case's cruxes with their rephrasings, negations and near misses."""
    models = load_models(model, reranker, precision)

    def assign_groups(questions: list[str]) -> dict[str, tuple[int, bool]]:
        """Return each question's group index, and whether it is negated within its group."""
        return {
            questions[member.index]: (group_index, member.negated)
            for group_index, group in enumerate(cruxlocal.merge(questions, models=models).groups)
            for member in group.members
        }

    outcomes_by_name: dict[str, list[bool]] = defaultdict(list)
    for cruxes in (case["cruxes"] for case in read_rows(file) if case["cruxes"]):
        variants = [[crux["question"], *crux["rephrasings"], crux["negation"], crux["near_miss"]] for crux in cruxes]
        groups = assign_groups([question for crux_variants in variants for question in crux_variants])
        for question, *rephrasings, negation, near_miss in variants:
            group_index, is_negated = groups[question]
            outcomes_by_name["rephrasings merged"] += [groups[text] == groups[question] for text in rephrasings]
            outcomes_by_name["negations merged as negated"].append(groups[negation] == (group_index, not is_negated))
            outcomes_by_name["near misses merged"].append(groups[near_miss][0] == group_index)
    for row in read_rows(near_misses) if near_misses else []:
        groups = assign_groups([row["a"], row["b"]])
        outcomes_by_name["distinct pairs merged"].append(groups[row["a"]][0] == groups[row["b"]][0])
    for name, outcomes in outcomes_by_name.items():
        print_proportion(name, outcomes)


if __name__ == "__main__":
    app()
