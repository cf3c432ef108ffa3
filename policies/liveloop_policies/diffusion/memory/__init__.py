"""Fitting pipelines to the cards that are there. `planning.py` is where to start."""
