"""The formats of rows, each read as a conversation."""
