"""A run's folder and its saved state, from one launch to the next."""
