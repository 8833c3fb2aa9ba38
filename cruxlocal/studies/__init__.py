"""Comparisons over many questions. Every figure has a control, and an interval that resamples questions."""
