"""Benchmarks against peers. Run each from the checkout with python -m benchmarks.NAME."""
