"""From a conversation to tokens and pixels."""
