"""Fitting feedback by its likelihood, which needs no importance weight: greedy and old answers teach too."""
