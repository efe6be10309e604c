"""An offline tour: a tiny model learns digits, and then a larger tile size."""
