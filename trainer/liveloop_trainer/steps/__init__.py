"""The log's second format: streamed steps of episodes, each of which brings the reward for the one before.

It extends `join` and `batching`, so read those first, and then:

1. `joiner.py` and `filing.py`: from a read of the log to the episodes that it advances.
2. `linking.py`: putting an episode's steps in order, with one try of each.
3. `segmenting.py`: cutting those into the segments that are trained on.
4. `batches.py` and `backlog.py`: batches of segments, of which the freshest are preferred.

`logged_episodes.py` reads another policy's log in the same way, for offline training.
"""
