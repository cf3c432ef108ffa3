"""Choosing among candidates, and learning that from clicks.

1. `ranking.py`: the distribution of an ordered list.
2. `tower.py` and `model.py`: the click model, which scores a candidate for a shopper.
3. `actor.py`: from those scores to the probabilities that are served.
4. `impressions.py`: what was shown and what it earned, as arrays. `delays.py`: how late clicks come.
   `repeats.py`: the limit on one user's say on one item.
5. `fit.py`: the click model's likelihood. `recipe.py`: one update.
"""
