"""Deleting a user's or an episode's data, and tracing what a version was trained on."""
