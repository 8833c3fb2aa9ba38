"""The learned readers of an analysis: linear heads on the generator's activations, and their calibration."""
