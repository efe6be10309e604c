"""What each family of models computes."""
