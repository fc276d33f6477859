"""Where novalayer says what it found and did."""

import logging

# A child of Flower's logger, so that `flwr run --stream` shows it.
log = logging.getLogger("flwr.novalayer")
