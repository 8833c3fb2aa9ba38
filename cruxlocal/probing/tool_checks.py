"""Tool checks for a request with tools: does each tool fit, and is each required argument of the best tool given?

These features transfer between benchmarks, whereas a probe on the whole prompt overfits one benchmark's style.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cruxlocal.inputs.tool_schemas import ToolSchema, parse_tools_json
from cruxlocal.probing.recipe import ProbeInput

_MIN_ARGUMENT_PROBABILITY = 0.5

YesProbabilityReader = Callable[[str, list[ProbeInput]], NDArray[np.float64]]
"""Maps the name of a tool-check recipe and its inputs to P(yes) for each input."""


@dataclass
class ToolCheck:
    """The best-fitting tool, with the probability that the request gives each of its required arguments."""

    tool: ToolSchema | None = None
    fit_probability: float = 0.0
    argument_probabilities: dict[str, float] = field(default_factory=dict)

    @property
    def missing_arguments(self) -> list[str]:
        """The required arguments that the request probably omits."""
        return [
            name for name, probability in self.argument_probabilities.items() if probability < _MIN_ARGUMENT_PROBABILITY
        ]


def run_tool_checks(
    probe_inputs: Sequence[ProbeInput], read_yes_probabilities: YesProbabilityReader
) -> list[ToolCheck | None]:
    """Return a check for each request, or None for a request without a tool list."""
    requests = [request for request, _ in probe_inputs]
    tool_lists = [parse_tools_json(tools_json) for _, tools_json in probe_inputs]
    checks = [ToolCheck() for _ in probe_inputs]

    candidates = [(row, tool) for row, tools in enumerate(tool_lists) for tool in tools or ()]
    fit_probabilities = read_yes_probabilities(
        "tool_fits", [(requests[row], f"{tool.name}: {tool.description}") for row, tool in candidates]
    )
    for (row, tool), probability in zip(candidates, fit_probabilities, strict=True):
        if probability > checks[row].fit_probability:
            checks[row] = ToolCheck(tool, float(probability))

    arguments = [
        (row, name, description)
        for row, check in enumerate(checks)
        if check.tool
        for name, description in check.tool.required.items()
    ]
    argument_probabilities = read_yes_probabilities(
        "value_given", [(requests[row], f"{name}: {description}") for row, name, description in arguments]
    )
    for (row, name, _), probability in zip(arguments, argument_probabilities, strict=True):
        checks[row].argument_probabilities[name] = float(probability)
    return [None if tools is None else check for tools, check in zip(tool_lists, checks, strict=True)]


def build_tool_check_features(checks: Sequence[ToolCheck | None]) -> NDArray[np.float32]:
    """Return [checks, 4]: the centred log probabilities of act, ask and cannot, and a has-tools indicator.

    The row of a request without a tool list is all zeros.
    """
    features = np.zeros((len(checks), 4), np.float32)
    for row, check in enumerate(checks):
        if check:
            p_fits = np.clip(check.fit_probability, 0.01, 0.99)
            p_complete = np.clip(min(check.argument_probabilities.values(), default=1), 0.01, 0.99)
            log_probabilities = np.log([p_fits * p_complete, p_fits * (1 - p_complete), 1 - p_fits])
            features[row] = (*(log_probabilities - log_probabilities.mean()), 1)
    return features
