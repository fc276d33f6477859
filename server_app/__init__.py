"""The ServerApp: builds the strategy, and owns the run directory, checkpoints and metrics."""
