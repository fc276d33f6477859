"""What a model is trained for: a loss, a score, and what a prediction is."""
