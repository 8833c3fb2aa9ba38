"""The result types of `batch`."""

from cruxlocal.core.types import FORMAT_VERSION, FrozenModel
from cruxlocal.results.analysis import Outcome


class RunSummary(FrozenModel):
    """The summary of a finished run. `conclusions` maps each conclusion to its rollout count.

    `contested` is the mean of two fractions of all rollout pairs: those whose conclusions or numbers differ, and
    those with opposite stances on a crux.
    """

    contested: float
    outcome: Outcome
    conclusions: dict[str, int]
    cruxes: list[str]
    model: str


class TokenBudget(FrozenModel):
    """The token counts for sampling one question. All its rollouts share one prompt."""

    answers: int
    prompt_tokens: int
    most_generated_tokens: int


class BatchItem(FrozenModel):
    """A row of a batch. It has an `error`, or a run `folder` and its `standing`, or after a dry run a `budget`."""

    row: int
    id: str
    question: str
    error: str | None = None
    folder: str | None = None
    standing: RunSummary | None = None
    budget: TokenBudget | None = None


class Batch(FrozenModel):
    """The result of `batch`: one item per input row, in input order. `folder` is None after a dry run."""

    format: int = FORMAT_VERSION
    items: list[BatchItem]
    notes: list[str] = []
    folder: str | None = None
