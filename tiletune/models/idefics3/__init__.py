"""Idefics3, which includes SmolVLM."""
