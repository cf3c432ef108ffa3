"""What the trainer tells of its updates: reports, charts, lineage and metrics."""
