"""Soft actor-critic, on all the steps that the archive keeps."""
