"""One key table, reader and writer per checkpoint format."""
