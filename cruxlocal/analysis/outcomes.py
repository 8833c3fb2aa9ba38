"""What the rollouts conclude, as numbers that can be averaged and compared."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from cruxlocal.core import stats
from cruxlocal.results.analysis import Link, Rollout
from cruxlocal.text.units import CALENDAR_YEAR

# Conventions for "the answers agree". They apply to stated figures, not to a model's output.
MAX_RELATIVE_SPREAD = 0.1
MAX_LOG_ODDS_SPREAD = 0.4  # 50% against 60%, or 2% against 3%
PROBABILITY_BOUNDS = (0.01, 0.99)


@dataclass(frozen=True)
class OutcomeMeasure:
    """The finest outcome that most rollouts give: a probability, a number, or whether they reach `conclusion`."""

    name: Literal["probability", "number", "share"]
    conclusion: str | None = None

    @classmethod
    def from_rollouts(cls, rollouts: Sequence[Rollout]) -> OutcomeMeasure:
        for measure in (cls("probability"), cls("number")):
            if np.isfinite(measure.get_values(rollouts)).mean() > 1 / 2:
                return measure
        counts = Counter(rollout.conclusion for rollout in rollouts if rollout.conclusion)
        return cls("share", "yes" if counts.keys() <= {"yes", "no"} else counts.most_common(1)[0][0])

    def get_values(self, rollouts: Sequence[Rollout]) -> NDArray[np.float64]:
        """Return each rollout's outcome, or NaN where it gives none."""
        if self.name == "share":
            return np.array([x.conclusion and x.conclusion == self.conclusion for x in rollouts], float)
        return np.array([getattr(rollout, self.name) for rollout in rollouts], float)

    def compare_sides(self, yes_values: NDArray[np.float64], no_values: NDArray[np.float64]) -> Link | None:
        """Return the difference in outcome between two sides, or None if they have too few values."""
        yes = yes_values[np.isfinite(yes_values)]
        no = no_values[np.isfinite(no_values)]
        if not (len(yes) and len(no) and len(yes) + len(no) > 2):
            return None
        estimate = stats.estimate_proportion_difference if self.name == "share" else stats.estimate_mean_difference
        return Link(
            measure=self.name, conclusion=self.conclusion, yes=yes.mean(), no=no.mean(), difference=estimate(yes, no)
        )


def _has_conflicting_units(units: set[str]) -> bool:
    """Return whether two of `units` differ in a part that both state. "$" and "$ per year" do not."""
    numerators, _, denominators = zip(*(unit.partition("per ") for unit in {"", *units}), strict=True)
    return any(len({part.strip() for part in parts} - {""}) > 1 for parts in (numerators, denominators))


def has_divergent_outcomes(rollouts: Sequence[Rollout]) -> bool:
    """Return whether the outcomes differ enough that calling the answers agreed would mislead."""
    measure = OutcomeMeasure.from_rollouts(rollouts)
    values = measure.get_values(rollouts)
    values = values[np.isfinite(values)]
    if measure.name == "number":
        units = {rollout.unit for rollout in rollouts if rollout.unit}
        tolerance = 0 if CALENDAR_YEAR in units else MAX_RELATIVE_SPREAD * np.abs(values).max()
        return _has_conflicting_units(units) or bool(np.ptp(values) > tolerance)
    conclusions = {rollout.conclusion for rollout in rollouts}
    if measure.name == "probability":  # A forecast of exactly 50% has no conclusion.
        return len(conclusions) > 1 or bool(np.ptp(logit(values.clip(*PROBABILITY_BOUNDS))) > MAX_LOG_ODDS_SPREAD)
    return len(conclusions) > 1 or None in conclusions
