"""The result types of `pull` and `doctor`."""

from cruxlocal.core.types import FrozenModel
from cruxlocal.results.analysis import ModelInfo, ReaderInfo


class PulledModel(FrozenModel):
    name: str
    revision: str
    bytes: int


class PullResult(FrozenModel):
    """The result of `pull`: the models by role, and the offline model directory if one was requested."""

    models: dict[str, PulledModel]
    folder: str | None


class HitCount(FrozenModel):
    """A count of correct results (`hits`) out of `total`."""

    hits: int
    total: int


class Checkup(FrozenModel):
    """The result of `doctor`. `scores` is computed over `cases` synthetic cases with known cruxes."""

    hardware: str
    models: dict[str, ModelInfo]
    weight_gib: dict[str, float]
    readers: list[ReaderInfo]
    cases: int
    scores: dict[str, HitCount]
    seconds: float
