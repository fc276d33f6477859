"""Serves many simulated clients in one message."""
