"""The trainer daemon: join, batch, audit, update, publish."""
