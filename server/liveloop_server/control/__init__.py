"""Serving control policies. A step's path is in `policy.py`."""
