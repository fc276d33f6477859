"""What every layer uses: errors, files, names, seeds, users' code, and the log."""

import logging

from task.common.errors import DataError, NovalayerError, RefusalError, SettingsError, suggestion
from task.common.names import column_key, list_few
from task.common.seeds import derive_rng
from task.common.storage import Tensor, Tensors, write_atomically

# A child of Flower's logger, so that `flwr run --stream` shows it.
log = logging.getLogger("flwr.novalayer")
