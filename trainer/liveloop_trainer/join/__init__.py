"""Joining records with their rewards. All of its state is in Redis, so waiting costs the trainer no memory."""
