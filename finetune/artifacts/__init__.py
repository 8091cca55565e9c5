"""What a run leaves on disk: its folder, checkpoints, exported model, report and metrics."""
