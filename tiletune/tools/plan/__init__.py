"""`tiletune plan`."""
