"""All that needs more than the public API of Flower or Ray. Its tests hold each assumption."""
