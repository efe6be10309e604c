"""Llama 3.2 Vision: text that reads images through cross-attention."""
