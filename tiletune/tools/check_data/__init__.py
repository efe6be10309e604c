"""`tiletune check-data`."""
