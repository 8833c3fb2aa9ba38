"""Errors, settings, progress reporting, atomic storage and statistics. No torch."""
