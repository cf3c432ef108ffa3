"""Checks on a batch that move no weights: screening, the parity audit and off-policy estimates."""
