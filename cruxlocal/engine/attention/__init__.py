"""Attention over a prefix tree: the transformers backend, the mask, chunked prefill and decode."""
