"""Starts, follows and stops the Flower processes behind a run."""
