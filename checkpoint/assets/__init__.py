"""The tokenizer and the settings that travel with the weights."""
