"""`tiletune eval`: the scores, their files and the report."""
