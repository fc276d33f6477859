"""Tells whether novalayer works on this machine's GPU, and how fast. It needs torch and NumPy."""
