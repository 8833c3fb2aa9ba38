"""The model-written, model-labelled cases in `probes/cases/`, on which the readers are fitted."""

from functools import cache
from typing import Literal

from cruxlocal.core.types import FrozenModel
from cruxlocal.probing.recipe import DATA_DIRECTORY
from cruxlocal.results.analysis import Stance

CASES_DIRECTORY = DATA_DIRECTORY / "probes" / "cases"

type Offsets = tuple[int, int]


class LabelledQuestion(FrozenModel):
    """A yes/no question, with each answer's stance and the offsets of its supporting sentences, best first.

    `is_proposed` marks a question that the proposer wrote; the labeller wrote the others. Questions about one point
    share a `topic`, which begins with "K" if the labeller had listed that point as a crux unprompted.
    """

    question: str
    role: Literal["crux", "agreed", "solo", "main", "trivial", "unclear"]
    stances: list[Stance]
    quotes: list[list[Offsets]]
    topic: str | None = None
    is_proposed: bool = False
    is_decisive: bool = False
    keywords: list[str] = []

    @property
    def is_key_crux(self) -> bool:
        return self.role == "crux" and (self.topic or "").startswith("K")


class LabelledCase(FrozenModel):
    """A main question and its answers. Validation holds out whole authors.

    An outcome is an answer's probability, or its figure, or 1 if it reaches the commonest conclusion and else 0.
    """

    id: str
    author: str
    question: str
    answers: list[str]
    conclusions: list[str | None]
    outcomes: list[float | None]
    conclusion_quotes: list[Offsets | None]
    questions: list[LabelledQuestion]


@cache
def load_labelled_cases() -> list[LabelledCase]:
    """Return all cases, in the order in which a calibration takes them."""
    lines = [line for path in sorted(CASES_DIRECTORY.glob("*.jsonl")) for line in path.read_text("utf-8").splitlines()]
    return [LabelledCase.model_validate_json(line) for line in lines]


def select_cases(min_question_count: int) -> list[LabelledCase]:
    """Return the fewest leading cases that hold `min_question_count` labelled questions, or all of them."""
    selected_cases: list[LabelledCase] = []
    for case in load_labelled_cases():
        if sum(len(selected.questions) for selected in selected_cases) >= min_question_count:
            break
        selected_cases.append(case)
    return selected_cases
