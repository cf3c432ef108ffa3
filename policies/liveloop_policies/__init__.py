"""How each model family samples and scores, side by side, so that the two cannot drift apart."""
