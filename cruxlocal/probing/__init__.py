"""Readers: recipes, the features that a model gives for them, and the probes fitted on those."""
