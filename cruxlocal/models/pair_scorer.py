"""The interface through which pairs of questions are scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cruxlocal.core.settings import MatchLevel
from cruxlocal.text.similarity import TextEmbedder, compute_char_ngram_tfidf


class PairProbabilities(NamedTuple):
    """The probability of each relation between two questions, in the label order of the `same_question` recipe."""

    same: float
    opposite: float
    follows: float
    related: float
    different: float

    def get_match_probability(self, match_level: MatchLevel) -> float:
        """Return the total probability of the relations that are a match at `match_level`."""
        probability = self.same + self.opposite
        if match_level != "strict":
            probability += self.follows
        if match_level == "broad":
            probability += self.related
        return float(probability)


@dataclass(frozen=True)
class PairScorer:
    """A question-pair classifier with a cheap prefilter.

    `score_pairs` returns one row per pair, whose columns are the fields of `PairProbabilities`.
    `embed_texts` returns the vectors whose nearest neighbours are the pairs to score.
    """

    score_pairs: Callable[[list[tuple[str, str]]], NDArray[np.float64]]
    embed_texts: TextEmbedder = compute_char_ngram_tfidf
