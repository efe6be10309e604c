"""Weights in 4 bits, as bitsandbytes packs them."""
