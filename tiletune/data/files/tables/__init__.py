"""Each container, as a table with random access to its rows."""
