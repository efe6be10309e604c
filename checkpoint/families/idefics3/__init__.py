"""SmolVLM, SmolVLM2, granite-docling and Idefics3-8B: sizes, tensors and settings."""
