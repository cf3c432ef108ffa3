"""Redis itself: connecting, the keys, atomic writes, streams and the lease."""
