"""PyTorch's distributed checkpoint format."""
