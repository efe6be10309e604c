"""The commands that neither train nor serve a model."""
