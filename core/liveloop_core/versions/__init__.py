"""A policy's versions: the store of their files, their registry, and which one is released."""
