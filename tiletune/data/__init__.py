"""From a user's files to tokens, labels and tiles."""
