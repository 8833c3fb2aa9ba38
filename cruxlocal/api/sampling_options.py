"""The keyword arguments that `analyze` and `batch` share."""

from typing import Any, TypedDict, cast

from cruxlocal.api.load import ModelOptions
from cruxlocal.core.settings import MatchLevel, PairingMode, PromptStyle


class SamplingOptions(TypedDict, total=False):
    """The fields of `Settings` as keyword arguments. An omitted or None value falls back to the configuration."""

    n: int | None
    pairs: PairingMode | None
    match: MatchLevel | None
    flip: bool | None
    seed: int | None
    max_tokens: int | None
    temperature: float | None
    thinking: bool | None
    prompt: PromptStyle | None
    read_thoughts: bool | None


class AnalysisOptions(SamplingOptions, ModelOptions, total=False):
    """The sampling options and the model options."""


def split_analysis_options(options: AnalysisOptions) -> tuple[dict[str, Any], ModelOptions]:
    """Return the sampling options and the model options. Unknown names go to the latter, whose validation fails."""
    sampling_options = {name: value for name, value in options.items() if name in SamplingOptions.__optional_keys__}
    model_options = {name: value for name, value in options.items() if name not in sampling_options}
    return sampling_options, cast(ModelOptions, model_options)
