"""Running many questions: the scheduler that shares decode batches, the batch index, and the Ray pool."""
