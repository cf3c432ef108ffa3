"""Noticing, with no setting, that what is served has become worse than an earlier version."""
