"""Prompts whose text is divided into spans, such as sentences, and the mean hidden state of each span."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cruxlocal.engine.prefix_tree import IntArray, PrefixTree

NO_SPAN = -1


@dataclass(frozen=True)
class SpannedPrompt:
    """A prompt whose first tokens are divided into spans, and whose remaining tokens are a query about them."""

    token_ids: Sequence[int]
    span_indices: IntArray  # one per token before the query; NO_SPAN outside every span
    span_count: int


def map_nodes_to_spans(tree: PrefixTree, prompts: Sequence[SpannedPrompt]) -> IntArray:
    """Return each tree node's span index within its prompt, or NO_SPAN."""
    node_spans = np.full(len(tree), NO_SPAN)
    for path, prompt in zip(tree.paths, prompts, strict=True):
        node_spans[path[: len(prompt.span_indices)]] = prompt.span_indices
    return node_spans


def get_query_paths(tree: PrefixTree, prompts: Sequence[SpannedPrompt]) -> list[IntArray]:
    """Return the tree nodes of each prompt's query tokens."""
    return [path[len(prompt.span_indices) :] for path, prompt in zip(tree.paths, prompts, strict=True)]


class SpanStatePooler:
    """Accumulates each span's mean hidden state chunk by chunk, so that no per-token state is kept."""

    def __init__(self, tree: PrefixTree, prompts: Sequence[SpannedPrompt]) -> None:
        self._span_counts = [prompt.span_count for prompt in prompts]
        offsets = np.cumsum([0, *self._span_counts[:-1]])
        token_indices = [np.flatnonzero(prompt.span_indices != NO_SPAN) for prompt in prompts]
        # One entry per (prompt, span token) pair. Prompts with a common prefix repeat its nodes.
        self.span_nodes = np.concatenate([path[i] for path, i in zip(tree.paths, token_indices, strict=True)])
        self._entry_spans = np.concatenate(
            [x.span_indices[i] + offset for x, i, offset in zip(prompts, token_indices, offsets, strict=True)]
        )
        self._sums: Tensor | None = None

    def add_states(self, nodes: IntArray, states: Tensor) -> None:
        """Add the hidden states, [nodes, layers, hidden], of the sorted `nodes`."""
        if self._sums is None:
            self._sums = states.new_zeros(sum(self._span_counts), *states.shape[1:], dtype=torch.float32)
        is_in_chunk = np.isin(self.span_nodes, nodes)
        state_indices = torch.from_numpy(np.searchsorted(nodes, self.span_nodes[is_in_chunk])).to(states.device)
        span_indices = torch.from_numpy(self._entry_spans[is_in_chunk]).to(states.device)
        self._sums.index_add_(0, span_indices, states[state_indices].float())

    def collect_means(self) -> list[Tensor]:
        """Return each prompt's [spans, layers, hidden], on the CPU."""
        assert self._sums is not None
        token_counts = torch.from_numpy(np.bincount(self._entry_spans, minlength=len(self._sums))).clamp(min=1)
        return list((self._sums.cpu() / token_counts[:, None, None]).split(self._span_counts))
