"""How the number of cruxes grows with the number of rollouts."""

from collections.abc import Sequence
from math import comb

from cruxlocal.results.analysis import Crux, Growth


def compute_growth_curve(cruxes: Sequence[Crux], rollout_count: int) -> Growth:
    """Return the expected number of `cruxes` that split a random subset of the rollouts, for each subset size."""

    def compute_split_probability(crux: Crux, subset_size: int) -> float:
        without_yes = rollout_count - crux.stances.count("yes")
        without_no = rollout_count - crux.stances.count("no")
        silent = crux.stances.count("silent")
        unsplit_subsets = comb(without_yes, subset_size) + comb(without_no, subset_size) - comb(silent, subset_size)
        return 1 - unsplit_subsets / comb(rollout_count, subset_size)

    sizes = range(1, rollout_count + 1)
    return Growth(cruxes=[round(sum(compute_split_probability(crux, size) for crux in cruxes), 3) for size in sizes])
