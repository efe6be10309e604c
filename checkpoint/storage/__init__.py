"""Bytes in files: where a tensor lies, and how it gets there safely."""
