"""From a config to a model with its weights, for training and for inference."""
