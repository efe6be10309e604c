"""Runs and evaluations side by side."""
