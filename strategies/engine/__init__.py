"""Runs rounds over a Flower `Grid`, for any algorithm."""

import logging

# A child of Flower's logger, so that `flwr run --stream` shows it.
log = logging.getLogger("flwr.novalayer")
