"""Stage 9, optional: how far the model's conclusion moves when a crux's answer is given as a fact."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import ttest_rel

from cruxlocal.analysis.model_calls import GenerateText
from cruxlocal.analysis.outcomes import OutcomeMeasure
from cruxlocal.core.types import Estimate
from cruxlocal.results.analysis import Crux, Flip, Link, Rollout
from cruxlocal.text.prompts import Prompt, load_template

MAX_TESTED_CRUXES = 4
MAX_TESTED_ROLLOUTS = 6
MAX_FACT_TOKENS = 96

# The yes and no of a question that cannot matter. They show how far any added fact moves this model.
PLACEBO_FACTS = ("The question was written down on a Tuesday.", "The question was not written down on a Tuesday.")
_FACT_GRAMMAR = r"start: / [^\s][^\n?]{4,240}\./"


def run_flip_test(
    question: str,
    cruxes: Sequence[Crux],
    rollouts: Sequence[Rollout],
    build_prompt: Callable[[int], Prompt],
    generate: GenerateText,
    read_yes_probabilities: Callable[[Sequence[Prompt]], list[float]],
) -> list[Crux]:
    """Return `cruxes` with the first few tested. Those whose shift exceeds the placebo's come first, largest first.

    Each rollout is continued with the fact as a new turn, and the conclusion's probability is read from the logits.
    `build_prompt` gives the prompt that a rollout answered.
    """
    tested_cruxes = cruxes[:MAX_TESTED_CRUXES]
    facts = [*PLACEBO_FACTS, *_state_facts([crux.question for crux in tested_cruxes], generate)]
    conclusion = _select_reference_conclusion(rollouts)
    template = load_template(__package__, "flip")
    asked_conclusion = None if conclusion == "yes" else conclusion
    follow_ups = [template.render_prompt(fact=x, question=question, conclusion=asked_conclusion) for x in facts]
    prompts = [
        Prompt((*build_prompt(index).turns, rollout.text, *follow_up.turns))
        for index, rollout in enumerate(rollouts[:MAX_TESTED_ROLLOUTS])
        for follow_up in follow_ups
    ]
    probabilities = np.reshape(read_yes_probabilities(prompts), (-1, len(facts) // 2, 2))  # [rollouts, questions, side]
    placebo, *effects = (_estimate_shift(conclusion, *sides) for sides in probabilities.transpose(1, 2, 0))
    flipped_cruxes = [
        crux.model_copy(update={"flip": Flip(effect=effect, placebo=placebo, rollouts_per_side=len(probabilities))})
        for crux, effect in zip(tested_cruxes, effects, strict=True)
    ]
    return [*sorted(flipped_cruxes, key=_get_significant_shift, reverse=True), *cruxes[MAX_TESTED_CRUXES:]]


def _state_facts(questions: Sequence[str], generate: GenerateText) -> list[str]:
    """Return each question's yes and no as statements. A small model echoes the last word of "Is it so? No."."""
    template = load_template(__package__, "facts")
    prompts = [template.render_prompt(question=question, answer=x) for question in questions for x in ("Yes", "No")]
    return [reply.strip() for reply in generate(prompts, _FACT_GRAMMAR, MAX_FACT_TOKENS)]


def _select_reference_conclusion(rollouts: Sequence[Rollout]) -> str:
    """Return the conclusion whose probability is read: yes, the commonest one, or "more than" the median figure."""
    measure = OutcomeMeasure.from_rollouts(rollouts)
    if measure.name != "number":
        return measure.conclusion or "yes"
    by_number = sorted((x.number, x.conclusion or "") for x in rollouts if x.number is not None)
    return f"more than {by_number[len(by_number) // 2][1]}"


def _estimate_shift(conclusion: str, given_yes: NDArray[np.float64], given_no: NDArray[np.float64]) -> Link:
    """Return the mean shift, with a paired t interval, since both facts follow the same rollouts."""
    shifts = given_yes - given_no
    low, high = ttest_rel(given_yes, given_no).confidence_interval() if np.ptp(shifts) else (shifts[0], shifts[0])
    return Link(
        measure="logit_probability",
        conclusion=conclusion,
        yes=given_yes.mean(),
        no=given_no.mean(),
        difference=Estimate(value=shifts.mean(), low=max(low, -1), high=min(high, 1)),
    )


def _get_significant_shift(crux: Crux) -> float:
    """Return the size of the shift if its interval excludes every shift as small as the placebo's, and else 0."""
    assert crux.flip
    shift = crux.flip.effect.difference
    return abs(shift.value) if max(shift.low, -shift.high) > abs(crux.flip.placebo.difference.value) else 0
