"""From the queue of closed groups to batches of samples.

1. `batches.py`: when a batch is due, which groups it takes, and how its fates are entered.
2. `order.py`: whether those are the oldest or the newest.
3. `backlog.py`: which groups are skipped when traffic outruns the trainer.
4. `ancestry.py`: whether a reward that has changed is still in the weights, and so must be undone.
5. `silence.py`: which unrated answers join a batch, where `sides.py` finds that feedback has only one side.
6. `impressions.py`: the same for a click model, which takes them all.

The queue itself is `liveloop_core.log.ready`. Batches of streamed steps are made in `steps`.
"""
