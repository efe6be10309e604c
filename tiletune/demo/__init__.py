"""Two tours: a tiny model that gains resolution, offline, and SmolVLM shedding cost."""
