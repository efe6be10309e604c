"""`tiletune eval`."""
