"""The log and the archive as one list, which an operator searches, opens and reviews."""
