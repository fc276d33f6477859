"""The published data sets that have a name."""
