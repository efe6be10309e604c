"""Meshes, and the plans that spread the model over them."""
