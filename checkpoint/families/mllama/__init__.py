"""Llama 3.2 Vision's sizes, tensors and position tables."""
