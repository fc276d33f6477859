"""Runs algorithms over seeds and settings, and sums the runs up."""
