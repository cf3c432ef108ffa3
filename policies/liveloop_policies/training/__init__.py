"""What a family hands the trainer: its `Recipe` turns closed `Sample`s into one `TrainBatch`."""
