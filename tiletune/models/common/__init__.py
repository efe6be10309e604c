"""Modules and input structures that the families share."""
