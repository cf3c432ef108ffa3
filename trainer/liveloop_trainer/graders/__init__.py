"""Reward functions and judges: they read the records, and write rewards as a user would."""
