"""`tiletune predict`."""
