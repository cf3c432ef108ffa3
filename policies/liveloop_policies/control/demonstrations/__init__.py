"""Learning from episodes that another controller, or a person, has played.

1. `datasets.py` and `logs.py` read them as rows of the policy's own layout, and `records.py` makes records.
2. `runs.py` joins those into runs of steps again, from which `lots.py` cuts minibatches.
3. `cloning.py` fits the actor to them, and `imitator.py` makes a version of it.
"""
