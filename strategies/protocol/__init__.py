"""The messages, and their form on the wire."""
