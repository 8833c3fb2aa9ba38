"""The base class of result types, and the value types that every layer shares."""

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class Estimate(FrozenModel):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class Span(FrozenModel):
    """A half-open range of code point offsets into a rollout's text."""

    start: int
    end: int
