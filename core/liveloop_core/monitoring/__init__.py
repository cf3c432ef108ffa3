"""What the servers keep for the status and the charts, beside the books."""
