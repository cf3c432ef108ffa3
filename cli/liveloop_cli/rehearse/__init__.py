"""`rehearse`: a labelled file, played as users. Start at `rehearsal.py`."""
