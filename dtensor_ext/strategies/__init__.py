"""Sharding strategies for DTensor's sharding propagator."""
