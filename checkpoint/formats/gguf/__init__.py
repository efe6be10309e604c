"""GGUF for llama.cpp, which is written and never read: the decoder, and the encoder apart."""
