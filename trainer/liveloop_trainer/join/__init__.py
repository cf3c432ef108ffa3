"""Joining records with their rewards. All its state is in Redis, so waiting costs the trainer no memory.

A *unit* is what closes together: a group of episodes, one episode, or one inference. Read in this order:

1. `joiner.py`: one round, which reads the log, files what came and closes what is due.
2. `filing.py`: which unit a record joins. `groups.py` says when a unit takes no more.
3. `closing.py`: when a unit closes, by the rule in `liveloop_core.log.finality`.
4. `returns.py`: what each choice has earned, or why it is dropped.
5. `revising.py`: what is queued again when feedback changes after that.

Closed units go on to `batching`. Streamed steps are joined in `steps`.
"""
