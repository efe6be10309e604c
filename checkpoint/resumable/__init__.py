"""A run's checkpoints, saved in the background."""
