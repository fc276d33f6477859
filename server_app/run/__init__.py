"""What a run writes: its directory, checkpoints, events and tracking."""
