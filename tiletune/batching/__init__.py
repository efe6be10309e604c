"""Which samples make each step, and which rank takes which."""
