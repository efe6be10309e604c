"""Figures on held-out rows, during a run."""
