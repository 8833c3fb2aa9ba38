"""Kernel fusion for a layer's elementwise operations, which on a GPU otherwise take as long as its matmuls."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from cruxlocal.core.storage import get_cache_directory


def fuse_norms(layers: nn.ModuleList) -> None:
    """Replace each RMSNorm's forward with torch's fused `rms_norm` kernel. Needs no compilation."""
    norms: list[Any] = [module for module in layers.modules() if type(module).__name__.endswith("RMSNorm")]
    for norm in norms:
        # Llama scales by `weight` and Gemma 3 by `1 + weight`. A constant input yields the effective gain of either.
        gain = norm(torch.full_like(norm.weight, 1024)) if hasattr(norm, "weight") else None
        norm.forward = partial(_apply_rms_norm, gain, norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


def _apply_rms_norm(gain: Tensor | None, eps: float, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, hidden_states.shape[-1:], gain, eps)


def compile_layers(layers: nn.ModuleList) -> None:
    """Compile each layer, which also fuses RoPE and activations. Identical layers share kernels, cached on disk."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(get_cache_directory("kernels")))
    for layer in layers:
        layer.compile(dynamic=True)
