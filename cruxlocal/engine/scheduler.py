"""The batch scheduler: how many of the waiting requests decode together."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cruxlocal.engine.prefix_tree import PrefixTree
from cruxlocal.engine.sequence import GenerationRequest

MAX_BATCH_SIZE = 256


def compute_max_batch_size(
    waiting: Sequence[GenerationRequest],
    kv_budget_bytes: float,
    kv_bytes_per_token: Counter[int | None],
    max_masked_tokens: int,
) -> int:
    """Return how many requests from the front of `waiting` form the next batch. It is at least 1.

    The batch's KV cache must fit in `kv_budget_bytes`. Attention scores that are computed only to be masked must not
    exceed `max_masked_tokens`, the count at which they cost as much as a separate forward pass.
    """
    batch_size = min(len(waiting), MAX_BATCH_SIZE)
    while batch_size > 1:
        batch = waiting[:batch_size]
        tree = PrefixTree.from_prompts([request.prompt for request in batch])
        kv_bytes = estimate_batch_kv_bytes(tree, max(request.max_step_count for request in batch), kv_bytes_per_token)
        if kv_bytes <= kv_budget_bytes and count_masked_shared_tokens(tree) <= max_masked_tokens:
            break
        batch_size = batch_size * 3 // 4
    return batch_size


def count_masked_shared_tokens(tree: PrefixTree) -> int:
    """Return the shared tokens that are not in a sequence's own prompt, summed over the sequences.

    A decode step scores every sequence against all shared keys, and then masks these.
    """
    is_shared = tree.compute_shared_mask()
    return len(tree.paths) * int(is_shared.sum()) - sum(int(is_shared[path].sum()) for path in tree.paths)


def estimate_batch_kv_bytes(tree: PrefixTree, step_count: int, kv_bytes_per_token: Counter[int | None]) -> int:
    """Return the size of the decode KV cache: shared tokens once, and per-sequence tokens padded to the longest.

    `kv_bytes_per_token` is keyed by sliding window, with None for full attention.
    """
    is_shared = tree.compute_shared_mask()
    total_bytes = 0
    for window, token_bytes in kv_bytes_per_token.items():
        visible_paths = [path if window is None else path[-window:] for path in tree.paths]
        shared_count = int(is_shared[np.unique(np.concatenate(visible_paths))].sum())
        per_sequence_count = max(int((~is_shared[path]).sum()) for path in visible_paths) + step_count
        total_bytes += token_bytes * (shared_count + per_sequence_count * len(tree.paths))
    return total_bytes
