"""Sets up and runs a federation across machines, on Flower's SuperLink and its Fleet API."""
