"""Simulated users, for `liveloop demo`."""
