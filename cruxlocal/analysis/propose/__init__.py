"""Stage 5: candidate questions."""
