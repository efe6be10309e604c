"""Placement rules for DTensor's sharding propagator. Private."""
