"""Checks that move no weights: an update's guards, screening, the parity audit and off-policy estimates."""
