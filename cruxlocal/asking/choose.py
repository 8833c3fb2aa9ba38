"""Multiple-choice selection, corrected for the model's position bias."""

from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from cruxlocal.asking.policy import classify_risk
from cruxlocal.probing.extractors import ChatExtractor
from cruxlocal.results.asking import Choice
from cruxlocal.text.prompts import load_template

OptionOrders = NDArray[np.int64]
"""The option index at each position of each prompt, with shape [orders, positions]."""

OrderScorer = Callable[[OptionOrders], NDArray[np.float64]]
"""A function that returns the model's probability for each position of each order."""

_MAX_ROTATION_COUNT = 3
_LOG_EPSILON = 1e-9


class OptionEstimate(NamedTuple):
    """The debiased probability of each option, and how the option orders compared."""

    probabilities: NDArray[np.float64]
    orders_agree: bool  # every rotation ranked the most probable option first
    used_runoff: bool


def choose_option(
    generator: ChatExtractor, question: str, options: Sequence[str], context: str = "", seed: int = 0
) -> Choice:
    """Return the most probable option. `options` are sorted before shuffling, so their input order has no effect."""
    sorted_options = sorted(options)
    score_orders = partial(compute_position_probabilities, generator, question, sorted_options, context)
    with generator.get_engine().enable_prefix_caching():
        estimate = estimate_option_probabilities(score_orders, len(options), seed)
    probabilities = estimate.probabilities
    best_option = sorted_options[np.argsort(probabilities)[-1]]
    is_coin_flip = not estimate.orders_agree
    risk = classify_risk(" ".join([context, question, *options]))
    return Choice(
        question=question,
        probabilities={option: round(probabilities[sorted_options.index(option)], 4) for option in options},
        best=best_option,
        head_to_head=estimate.used_runoff,
        recommended=None if risk or is_coin_flip else best_option,
        withheld=risk or ("coin flip" if is_coin_flip else None),
    )


def compute_position_probabilities(
    generator: ChatExtractor, question: str, options: Sequence[str], context: str, orders: OptionOrders
) -> NDArray[np.float64]:
    """Return the next-token probability of each answer letter (A, B, ...), with shape [orders, positions]."""
    letters = ascii_uppercase[: orders.shape[1]]
    template = load_template(__package__, "choose")
    prompts = []
    for order in orders:
        lettered_options = [(letter, options[index]) for letter, index in zip(letters, order, strict=True)]
        prompts.append(template.render_prompt(context=context, question=question, options=lettered_options))
    return generator.compute_label_probabilities(prompts, letters)


def estimate_option_probabilities(score_orders: OrderScorer, option_count: int, seed: int) -> OptionEstimate:
    """Return debiased probabilities from rotations of one shuffled order, with a top-two runoff if they disagree."""
    orders = _build_rotations(np.random.default_rng(seed).permutation(option_count))
    position_probabilities = score_orders(orders)
    probabilities = _remove_position_bias(orders, position_probabilities)
    top_two = np.argsort(probabilities)[-2:]
    order_winners = orders[np.arange(len(orders)), position_probabilities.argmax(axis=1)]
    orders_agree = bool((order_winners == top_two[-1]).all())
    if orders_agree or option_count == 2:
        return OptionEstimate(probabilities, orders_agree, used_runoff=False)
    # The runoff redistributes the top two's total probability between them.
    runoff_orders = _build_rotations(top_two)
    runoff_probabilities = _remove_position_bias(runoff_orders, score_orders(runoff_orders))
    probabilities[top_two] = probabilities[top_two].sum() * runoff_probabilities[top_two]
    return OptionEstimate(probabilities, orders_agree=False, used_runoff=True)


def _build_rotations(option_indices: NDArray[np.int64]) -> OptionOrders:
    rotation_count = min(_MAX_ROTATION_COUNT, len(option_indices))
    return np.array([np.roll(option_indices, shift) for shift in range(rotation_count)])


def _remove_position_bias(orders: OptionOrders, position_probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return probabilities by option index, with 0 for an option that is not in `orders`.

    Fits log p = option effect + position effect + order effect by least squares, and takes the softmax of the option
    effects. The order effect absorbs each prompt's normalizing constant.
    """
    order_indices, position_indices = np.indices(orders.shape).reshape(2, -1)
    factors = (orders.ravel(), position_indices, order_indices)
    design_matrix = np.hstack([np.eye(factor.max() + 1)[factor] for factor in factors])
    effects = np.linalg.lstsq(design_matrix, np.log(position_probabilities.ravel() + _LOG_EPSILON))[0]
    option_indices = orders[0]
    probabilities = np.zeros(option_indices.max() + 1)
    probabilities[option_indices] = softmax(effects[option_indices])
    return probabilities
