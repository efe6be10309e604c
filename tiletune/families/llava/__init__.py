"""LLaVA 1.5: each patch of one square becomes a token of the text."""
