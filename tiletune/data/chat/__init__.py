"""Chat templates and tokenization."""
