"""`tiletune compare`."""
