"""Runs rounds over a Flower `Grid`, for any algorithm."""
