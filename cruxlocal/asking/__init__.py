"""Assumption detection, request triage, option choice, the action gate and the decision record."""
