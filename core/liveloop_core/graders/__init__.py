"""Reward functions, and what servers and the trainer's graders share."""
