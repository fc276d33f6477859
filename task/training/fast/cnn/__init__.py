"""The built-in CNN on a CPU, in compiled loops and without autograd."""
