"""Commands, the local supervisor and demos."""
