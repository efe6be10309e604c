"""A run's resumable checkpoints."""
