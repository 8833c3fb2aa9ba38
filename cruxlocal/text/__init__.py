"""Text utilities: sentence splitting, similarity, English heuristics, units and prompt templates. No torch."""
