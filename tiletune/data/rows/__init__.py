"""Shapes: from a row to a conversation."""
