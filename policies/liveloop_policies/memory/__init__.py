"""Fitting all of a config's policies to the cards that are there. `plan.py` is where to start."""
