"""Character error rate against cost per image, on lines of typewritten text."""
