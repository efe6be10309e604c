"""The model families. family.py is their protocol, and registry.py lists them."""
