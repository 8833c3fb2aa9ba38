"""Fitting the heads on the activations of labelled cases."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from sklearn.linear_model import Ridge

from cruxlocal.core.types import Span
from cruxlocal.readers.cases import Offsets
from cruxlocal.readers.features import CaseFeatures
from cruxlocal.readers.heads import ActivationHeads, FloatArray, LinearMap
from cruxlocal.text.sentences import split_quotable_spans

# Ridge penalties are relative to inputs scaled to a mean squared norm of 1.
SENTENCE_PENALTY = 3.0
CELL_PENALTY = 1.0
QUESTION_PENALTY = 1.0
QUOTE_PENALTY = 1.0
MAX_QUOTE_ITERATIONS = 40
MAX_QUOTE_CELLS = 1500

# A shorter quote, such as "I doubt it.", says too little to propose a question from.
MIN_CLAIM_CHARACTERS = 40
MAX_CLAIMS_PER_STANCE = 2


def mark_quoted_spans(spans: Sequence[Span], quotes: Sequence[Offsets]) -> NDArray[np.bool_]:
    """Return which of `spans` overlap one of `quotes`."""
    return np.array([any(span.start < end and start < span.end for start, end in quotes) for span in spans])


def fit_activation_heads(examples: Sequence[CaseFeatures]) -> ActivationHeads:
    return ActivationHeads(_fit_sentence_head(examples), _fit_cell_head(examples), _fit_quote_head(examples))


def _fit_ridge(inputs: NDArray[np.float32], targets: ArrayLike, penalty: float) -> LinearMap:
    mean = inputs.mean(axis=0)
    spread = inputs.std(axis=0)
    # Scaling up a channel that barely moves would turn another machine's rounding into signal.
    min_spread = np.maximum(np.abs(mean) / 32, np.median(spread) / 2 + 1e-6)
    scale = np.maximum(spread, min_spread) * np.sqrt(inputs.shape[1], dtype=np.float32)
    ridge = Ridge(penalty).fit((inputs - mean) / scale, np.asarray(targets, np.float32).reshape(len(inputs), -1))
    weight = np.atleast_2d(ridge.coef_).T / scale[:, None]
    return LinearMap(np.vstack([weight, ridge.intercept_ - mean @ weight]).astype(np.float32))


def _fit_sentence_head(examples: Sequence[CaseFeatures]) -> LinearMap:
    targets = []
    for case in (example.case for example in examples):
        cruxes = [question for question in case.questions if question.is_key_crux and not question.is_proposed]
        for index, (answer, conclusion_quote) in enumerate(zip(case.answers, case.conclusion_quotes, strict=True)):
            spans = split_quotable_spans(answer)
            quotes = [quote for crux in cruxes for quote in crux.quotes[index][:MAX_CLAIMS_PER_STANCE]]
            is_claim = mark_quoted_spans(spans, [(i, j) for i, j in quotes if j - i >= MIN_CLAIM_CHARACTERS])
            is_verdict = mark_quoted_spans(spans, [conclusion_quote] if conclusion_quote else [])
            targets.append(np.column_stack([is_claim, is_verdict]))
    states = np.vstack([features.hidden_states for example in examples for features in example.sentences])
    return _fit_ridge(states, np.vstack(targets), SENTENCE_PENALTY)


def _fit_cell_head(examples: Sequence[CaseFeatures]) -> LinearMap:
    questions = [question for example in examples for question in example.case.questions]
    row_states = [np.stack([cell.hidden_states for cell in row]) for example in examples for row in example.cells]
    is_clear = np.array([question.role != "unclear" for question in questions for _ in question.stances])
    cell_states = np.vstack(row_states)[is_clear]
    stances = np.concatenate([question.stances for question in questions])[is_clear]
    takes_side = stances != "silent"
    question_targets = [
        [question.role == "main", question.role == "unclear", question.is_key_crux, question.is_decisive]
        for question in questions
    ]
    heads = [
        _fit_ridge(cell_states[takes_side], np.where(stances[takes_side] == "yes", 1, -1), CELL_PENALTY),
        _fit_ridge(cell_states, takes_side, CELL_PENALTY),
        _fit_ridge(np.stack([states.mean(axis=0) for states in row_states]), question_targets, QUESTION_PENALTY),
    ]
    return LinearMap(np.hstack([head.matrix for head in heads]))


def _fit_quote_head(examples: Sequence[CaseFeatures]) -> LinearMap:
    """Fit a softmax over each answer's spans, to maximise the probability of choosing a labelled one."""
    cells = []
    for example in examples:
        answer_spans = [split_quotable_spans(answer) for answer in example.case.answers]
        for question, row in zip(example.case.questions, example.cells, strict=True):
            for spans, quotes, cell in zip(answer_spans, question.quotes, row, strict=True):
                is_quoted = mark_quoted_spans(spans, quotes)
                if is_quoted.any():
                    cells.append((cell.attention, is_quoted))
    cells = [cells[index] for index in np.random.default_rng(0).permutation(len(cells))[:MAX_QUOTE_CELLS]]
    attention = np.vstack([cell_attention for cell_attention, _ in cells], dtype=np.float32)
    is_quoted = np.concatenate([cell_is_quoted for _, cell_is_quoted in cells])
    span_counts = [len(cell_is_quoted) for _, cell_is_quoted in cells]
    cell_starts = np.cumsum([0, *span_counts[:-1]])

    def compute_loss_and_gradient(weight: FloatArray) -> tuple[float, FloatArray]:
        logits = (attention @ weight.astype(np.float32)).astype(np.float64)
        quoted_logits = np.where(is_quoted, logits, -np.inf)
        log_totals = np.logaddexp.reduceat(logits, cell_starts)
        log_quoted_totals = np.logaddexp.reduceat(quoted_logits, cell_starts)
        errors = np.exp(logits - log_totals.repeat(span_counts))
        errors -= np.exp(quoted_logits - log_quoted_totals.repeat(span_counts))
        loss = (log_totals - log_quoted_totals).sum() + QUOTE_PENALTY * weight @ weight / 2
        return float(loss), errors.astype(np.float32) @ attention + QUOTE_PENALTY * weight

    initial_weight = np.zeros(attention.shape[1])
    options = {"maxiter": MAX_QUOTE_ITERATIONS}
    weight = minimize(compute_loss_and_gradient, initial_weight, jac=True, method="L-BFGS-B", options=options).x
    return LinearMap(np.append(weight, 0)[:, None].astype(np.float32))
