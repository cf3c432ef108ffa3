"""What a batch's feedback is worth, before any family or algorithm sees it.

1. `influence.py`: how much say each user and each request still has.
2. `turns.py`: which reward each turn of an episode answers for.
3. `scale.py`: how a reward compares with those that the policy has had.

`history.py` takes these steps in order, and holds what they remember from one batch to the next.
"""
