"""Accuracy against cost per image, on reading the dates of real receipts."""
