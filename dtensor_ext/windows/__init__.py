"""Dispatcher handlers that move a few rows, so that a result stays sharded. Private."""
