"""What the families' models share."""
