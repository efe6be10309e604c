"""File formats: from a path to rows of plain Python values."""
