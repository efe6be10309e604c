"""The non-weight files of a checkpoint: tokenizer, chat template and settings."""
