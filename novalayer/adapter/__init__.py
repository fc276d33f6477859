"""All that needs more than the public API of Flower. Its tests hold each assumption."""
