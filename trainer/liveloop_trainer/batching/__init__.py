"""From the `ready` stream to batches of closed examples."""
