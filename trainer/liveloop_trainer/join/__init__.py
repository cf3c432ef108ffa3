"""Joining records with their rewards. All its state is in Redis, so waiting costs the trainer no memory."""
