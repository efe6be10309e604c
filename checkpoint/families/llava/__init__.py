"""LLaVA 1.5, as Hugging Face stores it."""
