"""Samples in, weights out. Start at `update.py`. Nothing here knows of Redis or of a model family."""
