"""FedNova and FLAYER inside a Flower app of your own."""
