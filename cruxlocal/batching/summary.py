"""The summary of a finished run in a batch index."""

from itertools import combinations
from statistics import fmean

from cruxlocal.analysis.outcomes import has_divergent_outcomes
from cruxlocal.results.analysis import Analysis
from cruxlocal.results.batch import RunSummary
from cruxlocal.results.sides import group_by_conclusion


def summarize_run(result: Analysis) -> RunSummary:
    """Return the run's index entry. `contested` averages two rates of disagreement over all pairs of rollouts."""
    index_pairs = list(combinations(range(len(result.rollouts)), 2))
    concluded = [rollout for rollout in result.rollouts if rollout.conclusion or rollout.probability is not None]
    divergent_outcome_count = sum(has_divergent_outcomes(pair) for pair in combinations(concluded, 2))
    opposed_stance_count = sum(
        any({crux.stances[first], crux.stances[second]} == {"yes", "no"} for crux in result.cruxes)
        for first, second in index_pairs
    )
    return RunSummary(
        contested=round(fmean([divergent_outcome_count, opposed_stance_count]) / len(index_pairs), 4),
        outcome=result.outcome,
        conclusions={group.label: len(group.answer_numbers) for group in group_by_conclusion(result)},
        cruxes=[crux.question for crux in result.cruxes],
        model=result.models["generator"].name,
    )
