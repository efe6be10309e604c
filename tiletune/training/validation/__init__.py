"""Validation during a run."""
