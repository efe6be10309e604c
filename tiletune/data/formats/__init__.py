"""Row formats, such as chat messages, VQA and preference pairs, each read as a Conversation."""
