"""The result types that the public functions return. Does not import torch."""
