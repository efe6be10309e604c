"""`tiletune check-data`'s survey, report and picture."""
