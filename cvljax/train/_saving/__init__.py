"""What a run in training writes and reads back: checkpoints and logs."""
