"""Readers for a user's own tables, images and arrays."""
