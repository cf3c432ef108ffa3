"""The trainer's side of the archive: from a batch to its rows, and from a row to a sample."""
