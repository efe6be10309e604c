"""`tiletune demo`."""
