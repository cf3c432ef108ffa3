"""Comparing two arms of live traffic. Nothing here does any I/O."""
