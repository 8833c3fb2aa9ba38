"""The command-line form of `SamplingOptions`, shared by `analyze` and `batch`."""

from collections.abc import Callable
from inspect import Parameter, signature

from cruxlocal.cli import options

_SAMPLING_OPTIONS = {
    "n": options.RolloutCount,
    "pairs": options.Pairs,
    "match": options.Match,
    "flip": options.Flip,
    "seed": options.Seed,
    "max_tokens": options.MaxTokens,
    "temperature": options.Temperature,
    "thinking": options.Thinking,
    "prompt": options.Prompt,
    "read_thoughts": options.ReadThoughts,
}


def add_sampling_options(command: Callable[..., None]) -> Callable[..., None]:
    """Insert the sampling options after the command's first parameter. Its `**kwargs` receives their values."""
    command_signature = signature(command)
    first_parameter, *other_parameters = command_signature.parameters.values()
    sampling_parameters = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)
        for name, annotation in _SAMPLING_OPTIONS.items()
    ]
    parameters = [first_parameter, *sampling_parameters, *other_parameters]
    command.__signature__ = command_signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = command.__annotations__ | _SAMPLING_OPTIONS
    return command
