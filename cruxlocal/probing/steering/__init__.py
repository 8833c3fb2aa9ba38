"""Finding and evaluating dials, which steer a model by editing its activations."""
