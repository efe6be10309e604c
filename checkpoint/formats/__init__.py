"""Where each tensor lies in each format's files."""
