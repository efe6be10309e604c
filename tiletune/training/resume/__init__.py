"""Checkpointing and resuming a run."""
