"""Which of the archive's examples an update is shown again."""
