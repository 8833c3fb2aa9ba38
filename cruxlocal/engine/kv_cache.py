"""The KV cache of one layer, in its decode layout and in its prefill layout."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cruxlocal.engine.hardware import copy_to_device
from cruxlocal.engine.prefix_tree import IntArray

type KVPair = tuple[Tensor, Tensor]


@dataclass
class LayerKVCache:
    """One layer's KV cache during decoding.

    Prompt tokens that several sequences share are stored once. Each sequence's other prompt tokens are left-padded to
    `prompt_slot_count`, so at a given step every sequence writes its new token to the same slot.
    """

    shared_keys: Tensor  # [kv_heads, shared_tokens, head_dim]
    shared_values: Tensor
    per_sequence_keys: Tensor  # [batch, kv_heads, slots, head_dim]
    per_sequence_values: Tensor
    prompt_slot_count: int

    @property
    def per_sequence_kv(self) -> KVPair:
        return self.per_sequence_keys, self.per_sequence_values


@dataclass(frozen=True)
class NodeKV:
    """One layer's keys and values during prefill, [1, kv_heads, nodes, head_dim], for the prefix-tree `nodes`."""

    keys: Tensor
    values: Tensor
    nodes: IntArray
    window: int | None

    def select_nodes(self, mask: NDArray[np.bool_]) -> NodeKV:
        if mask.all():
            return self
        keys, values = gather_kv((self.keys, self.values), np.flatnonzero(mask))
        return NodeKV(keys, values, self.nodes[mask], self.window)


def gather_kv(kv: KVPair, token_indices: IntArray) -> KVPair:
    """Return copies of the keys and values at `token_indices`."""
    keys, values = kv
    index = copy_to_device(token_indices, keys.device)
    return keys.index_select(2, index), values.index_select(2, index)
