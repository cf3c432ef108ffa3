"""`doctor`: whether a config will run on a machine, as a report that can be pasted anywhere."""
