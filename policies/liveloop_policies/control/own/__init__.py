"""An actor that a user has written: its file, its contract, and its place among the other actors."""
