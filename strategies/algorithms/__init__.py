"""The built-in algorithms, a file each."""
