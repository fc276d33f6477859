"""The secure sum of Bonawitz et al. (CCS 2017), in its form for an active adversary."""
