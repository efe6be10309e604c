"""From prompts to replies, many at a time."""
