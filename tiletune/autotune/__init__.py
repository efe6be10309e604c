"""Chooses the keys that are `auto`, from models of memory and step time."""
