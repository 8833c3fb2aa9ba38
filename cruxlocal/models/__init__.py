"""Which checkpoints to use, where to find them, and the loaded models with their readers."""
