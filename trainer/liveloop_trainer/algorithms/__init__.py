"""Estimators and losses: pure tensor functions, shared by every family."""
