"""Training a Decision Transformer: it imitates episodes, given the returns that they turned out to have."""
