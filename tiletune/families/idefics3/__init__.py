"""SmolVLM and its kin: tiles become tokens of the text."""
