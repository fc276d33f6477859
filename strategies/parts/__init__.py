"""What an algorithm is made of."""
