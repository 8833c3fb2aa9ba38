"""The linear heads that turn activations into a few numbers per sentence and per cell."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax

type FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class LinearMap:
    """An affine map, stored as [inputs + 1, outputs]. The last row is the bias."""

    matrix: NDArray[np.float32]

    def __call__(self, inputs: ArrayLike) -> FloatArray:
        return np.asarray(np.asarray(inputs) @ self.matrix[:-1] + self.matrix[-1], np.float64)


@dataclass(frozen=True)
class SentenceReading:
    """What the heads read from the quotable spans of one answer. Each array has one row per span."""

    claim_scores: FloatArray  # the probability that the span supports a stance on a crux
    verdict_scores: FloatArray  # the probability that the span states the answer's conclusion
    embeddings: NDArray[np.float16]


class CellReading(NamedTuple):
    """What the heads read from one question asked of one answer. The scores are uncalibrated ridge outputs."""

    side_score: float  # +1 for yes and -1 for no, given that the answer takes a side
    takes_side_score: float
    restatement_score: float  # the question repeats the main question
    unclear_score: float  # the question is garbled, or is about the writers
    key_crux_score: float
    decisive_score: float
    quote_index: int
    quote_probability: float


@dataclass(frozen=True)
class ActivationHeads:
    """The heads on the generator's activations."""

    sentence: LinearMap  # sentence states -> (claim, verdict)
    cell: LinearMap  # last-token states -> the first six fields of CellReading
    quote: LinearMap  # attention to a span -> the logit that it supports the stance

    def read_sentences(self, hidden_states: NDArray[np.float32], embeddings: NDArray[np.float32]) -> SentenceReading:
        claim_scores, verdict_scores = self.sentence(hidden_states).T
        # Gemma's activations exceed the float16 range unless they are normalised.
        norms = np.sqrt(np.square(embeddings).mean(axis=1, keepdims=True)) + np.finfo(np.float32).tiny
        return SentenceReading(claim_scores, verdict_scores, (embeddings / norms).astype(np.float16))

    def read_cell(self, hidden_states: NDArray[np.float32], attention: NDArray[np.float32]) -> CellReading:
        quote_probabilities = softmax(self.quote(attention)[:, 0])
        scores = self.cell(hidden_states).round(4).tolist()
        return CellReading._make([*scores, int(quote_probabilities.argmax()), round(quote_probabilities.max(), 4)])
