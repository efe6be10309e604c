"""GGUF export for llama.cpp, as one file for the decoder and one for the vision encoder."""
