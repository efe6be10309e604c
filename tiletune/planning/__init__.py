"""A run's memory and traffic, found by running it on fake tensors."""
