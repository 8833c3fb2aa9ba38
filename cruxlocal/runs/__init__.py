"""The run directory, run identity, and the cache of model calls."""
