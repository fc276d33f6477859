"""What is learned: data, splits, models, local training and scoring. Knows nothing of Flower."""
