"""What every layer uses: errors, files, names, seeds, the log and users' code."""
