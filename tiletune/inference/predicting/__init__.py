"""`tiletune predict`, and the file that it resumes."""
