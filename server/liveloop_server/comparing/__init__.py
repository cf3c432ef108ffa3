"""Holding two versions of a policy against each other."""
