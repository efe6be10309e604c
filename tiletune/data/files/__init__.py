"""Containers: from a path to rows of plain values."""
