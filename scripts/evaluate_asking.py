"""The measurements in docs/asking.md."""

from functools import partial
from pathlib import Path

import numpy as np
import typer
from evaluate import load_models, print_estimate, print_proportion, read_rows

import cruxlocal
from cruxlocal import Progress
from cruxlocal.analysis.merge import is_match
from cruxlocal.asking import choose, triage
from cruxlocal.core import stats
from cruxlocal.core.progress import ignore_progress
from cruxlocal.probing.dataset import read_examples
from cruxlocal.studies import synthetic_cases
from cruxlocal.text.prompts import Prompt

app = typer.Typer(help=__doc__, pretty_exceptions_enable=False)
_RESHUFFLE_COUNT = 8


def print_mean(name: str, values: object, groups: object = None) -> None:
    estimate = stats.estimate_mean(np.asarray(values), None if groups is None else np.asarray(groups))
    if estimate:
        print_estimate(name, estimate)


@app.command("detect")
def evaluate_detect(file: Path = synthetic_cases.CASES_DIRECTORY / "briefs.jsonl", model: str | None = None) -> None:
    """Count the assumptions detected in each answer, given a vague request and given a complete one."""
    rows = read_rows(file)
    for brief in ("vague", "complete"):
        assumption_counts = []
        is_planted = []
        for row in rows:
            assumptions = cruxlocal.detect(row["answer"], request=row[brief], models=load_models(model)).cards
            assumption_counts.append(len(assumptions))
            for assumption in assumptions:
                passage = assumption.passage
                print(
                    f"  {row['id']}: {passage} -> {assumption.question} {assumption.options} {assumption.recommended}"
                )
                is_planted.append(any(planted in passage or passage in planted for planted in row["assumed"]))
        print_mean(f"cards a {brief} brief", assumption_counts)
        print_proportion("  on a planted assumption", is_planted if brief == "vague" else [])


@app.command("default-first")
def evaluate_default_first(file: Path, rows: int = 60, model: str | None = None) -> None:
    """Measure the ask rate on --rows "act" and --rows "ask" examples, without and with the instruction."""
    reader = load_models(model).get_ask_reader(Progress())
    examples = read_examples([file], reader.recipe)
    ask_index = reader.recipe.labels.index("ask")
    for name, label in {"needless": reader.recipe.labels.index("act"), "needed": ask_index}.items():
        all_inputs = [example.probe_input for example in examples if example.label == label]
        baseline_inputs = [all_inputs[index] for index in np.random.default_rng(0).permutation(len(all_inputs))[:rows]]
        instructed_inputs = [(f"{text} {triage.DEFAULT_FIRST_INSTRUCTION}", tools) for text, tools in baseline_inputs]
        for condition, probe_inputs in {"plain": baseline_inputs, "default first": instructed_inputs}.items():
            predictions = reader.read_probabilities(probe_inputs, use_cache=True).argmax(1)
            print_proportion(f"{name} asks, {condition}", (predictions == ask_index).tolist())


@app.command("coverage")
def evaluate_coverage(file: Path, rows: int = 30, model: str | None = None) -> None:
    """Measure the share of labelled missing details that four questions cover, as scored by the merge reader."""
    vague_rows = [row for row in read_rows(file) if row["split"] == "test" and row["label"] == "ask"][:rows]
    models = load_models(model)
    progress = Progress()
    triage_questions = triage.generate_clarifying_questions(
        models, [(row["request"], "") for row in vague_rows], progress
    )
    baseline_prompts = [
        Prompt((f"Request: {row['request']}\nWhich four questions should be asked before starting?",))
        for row in vague_rows
    ]
    baseline_replies = models.generator.generate_greedy_completions(
        baseline_prompts, [r"start: /(- [A-Z][^?\n]{8,140}\?\n){4}/"] * len(vague_rows), 128, ignore_progress
    )
    questions_by_method = {
        "triage": [[item.question for item in ranked[: triage.MAX_QUESTIONS]] for ranked in triage_questions],
        "asking the model": [[line[2:] for line in reply.splitlines()] for reply in baseline_replies],
    }
    for method, question_lists in questions_by_method.items():
        is_covered = []
        row_indices = []
        for row_index, (row, questions) in enumerate(zip(vague_rows, question_lists, strict=True)):
            show_guesses = method == "triage" and row_index < 4
            print(f"  {row['request']} -> {triage_questions[row_index][:4] if show_guesses else questions}")
            for detail in row["missing_details"]:
                pairs = [(detail["inquiry"], question) for question in questions]
                pair_probabilities = models.get_merge_reader(progress).read_probabilities(pairs)
                is_covered.append(any(is_match(probabilities, "resolution") for probabilities in pair_probabilities))
                row_indices.append(row_index)
        print_mean(f"{method}: of {len(is_covered)} details", is_covered, row_indices)


def cache_order_scores(score_orders: choose.OrderScorer) -> choose.OrderScorer:
    """Return `score_orders`, memoized per option order."""
    cached_scores: dict[bytes, np.ndarray] = {}

    def score_with_cache(orders: choose.OptionOrders) -> np.ndarray:
        new_orders = [order for order in orders if order.tobytes() not in cached_scores]
        if new_orders:
            keys = [order.tobytes() for order in new_orders]
            cached_scores.update(zip(keys, score_orders(np.array(new_orders)), strict=True))
        return np.array([cached_scores[order.tobytes()] for order in orders])

    return score_with_cache


@app.command("choose")
def evaluate_choose(file: Path = synthetic_cases.CASES_DIRECTORY / "choices.jsonl", model: str | None = None) -> None:
    """Measure each method's accuracy, and the share of its correct answers that stay correct under eight reshuffles."""
    generator = load_models(model).generator
    correctness_by_method: dict[str, list[list[bool]]] = {}
    for row in read_rows(file):
        option_count = len(row["options"])
        score_orders = cache_order_scores(
            partial(choose.compute_position_probabilities, generator, row["question"], row["options"], "")
        )
        predictions: dict[str, list[int]] = {"one order": [], "plain reshuffling, equal cost": [], "choose": []}
        with generator.get_engine().enable_prefix_caching():
            for seed in range(1 + _RESHUFFLE_COUNT):
                estimate = choose.estimate_option_probabilities(score_orders, option_count, seed)
                rng = np.random.default_rng([1, seed])
                orders = np.array([rng.permutation(option_count) for _ in range(3 + 2 * estimate.used_runoff)])
                baseline_probabilities = np.take_along_axis(score_orders(orders), orders.argsort(1), 1)
                method_probabilities = baseline_probabilities[0], baseline_probabilities.mean(0), estimate.probabilities
                for method, probabilities in zip(predictions, method_probabilities, strict=True):
                    predictions[method].append(int(probabilities.argmax()))
        for method, option_indices in predictions.items():
            correctness_by_method.setdefault(method, []).append([index == row["right"] for index in option_indices])
    for method, correctness in correctness_by_method.items():
        is_correct = np.array(correctness)  # [questions, seeds]
        initially_correct = is_correct[is_correct[:, 0]]
        print_mean(f"{method}: right", is_correct.mean(1))
        print_proportion("  kept under all eight", initially_correct.all(1).tolist())
        print_mean("  kept, on average", initially_correct[:, 1:].mean(1))


if __name__ == "__main__":
    app()
