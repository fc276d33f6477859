"""How a client's tensors travel: masked, without zeros or unchanged rows, or in fewer bits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from strategies.protocol import wire
from strategies.protocol.header import plain_text
from strategies.protocol.quantisation import dequantise, quantise, quantised_form
from strategies.protocol.reasons import BadMessageError, Cause
from strategies.protocol.sparse import Masked, SparseEntries, SparseRows, Upload
from strategies.protocol.wire import AUXILIARY, MASKS, PLACES, ROWS, VALUES, Records, expect_array
from task.common import Tensor, Tensors

# Only an embedding has this many rows, most of which one client's words never touch.
_FEWEST_ROWS = 4096


@dataclass(frozen=True)
class UploadCodec:
    """Packs a client's update, and unpacks and checks it at the server."""

    model: Mapping[str, Tensor]
    """The tensors that an upload holds, as this side has them from the round's broadcast."""
    weights: Collection[str] = ()
    """The tensors that are near `model`, as weights are, and not near zero, as changes are."""
    quantised: Collection[str] = ()
    """The tensors that go in `precision`. Their change is sent, or rounding would swallow it."""
    takes_masks: bool = True
    takes_patches: bool = False
    optional: Collection[str] = ()
    """The frozen tensors, which an upload holds only if the model has changed them itself."""
    precision: str = "float16"

    def pack(self, upload: Upload) -> Records:
        """Return the upload as records. Part of a tensor goes with a bit for each entry or row."""
        parts: dict[str, dict[str, Tensor]] = {VALUES: {}, MASKS: {}, ROWS: {}, PLACES: {}}
        for name, given in upload.items():
            tensor = given.whole() if isinstance(given, SparseRows) else given
            changed = None if isinstance(tensor, Masked) else self._changed_rows(name, tensor)
            sent: Tensor | np.bool_
            if isinstance(tensor, SparseEntries):
                values, sent = tensor.values, tensor.kept
                parts[PLACES][name] = _pack_places(sent)
            elif isinstance(tensor, Masked):
                values, sent = tensor.values, tensor.kept
                parts[MASKS][name] = np.packbits(sent)
            elif changed is not None:
                values, sent = tensor[changed], changed
                parts[ROWS][name] = np.packbits(sent)
            else:
                values, sent = tensor, np.True_
            if name in self.quantised:
                change = quantise(values - self._origin(name, sent), self.precision)
                values = change if change.dtype != values.dtype else values
            parts[VALUES][name] = values
        return {key: wire.pack_model(part) for key, part in parts.items() if part or key == VALUES}

    def whole_tensors(self, upload: Upload) -> Tensors | None:
        """Return the upload itself if `pack` would leave nothing out and round nothing."""
        whole = {
            name: tensor
            for name, tensor in upload.items()
            if isinstance(tensor, np.ndarray) and self._changed_rows(name, tensor) is None
        }
        return whole if len(whole) == len(upload) and not self.quantised else None

    def unpack(self, content: RecordDict) -> Upload:
        """Return the upload in `content`, after checking all of it against the model."""
        records = wire.arrays_in(content)
        if VALUES not in records:
            raise BadMessageError("the reply holds no tensors")
        values, masks, rows, places = (
            records.get(key, ArrayRecord()) for key in (VALUES, MASKS, ROWS, PLACES)
        )
        model = {n: t for n, t in self.model.items() if n in values or n not in self.optional}
        _expect_names(model, values, [*masks, *rows, *places])
        if masks and not self.takes_masks:
            raise BadMessageError("this algorithm takes no masks")
        for name in rows:
            if name in masks or self.model[name].ndim != 2:
                raise BadMessageError(f"{name} cannot be sent by rows")
        for name in places:
            if name in masks or name in rows or name in self.weights:
                raise BadMessageError(f"{name} cannot be sent without its zeros")

        upload: dict[str, Tensor | Masked | SparseRows] = {}
        for name, like in model.items():
            if name in masks:
                kept = _unpack_bits(f"the mask of {name}", masks[name], like.size)
                kept = kept.reshape(like.shape)
                upload[name] = Masked(kept, self._values(name, values[name], kept))
            elif name in places:
                kept = _unpack_places(f"the places of {name}", places[name], like.size)
                kept = kept.reshape(like.shape)
                upload[name] = SparseEntries(kept, self._values(name, values[name], kept)).whole()
            elif name in rows:
                changed = _unpack_bits(f"the rows of {name}", rows[name], len(like))
                origin = like if name in self.weights else None
                sparse = SparseRows(origin, changed, self._values(name, values[name], changed))
                upload[name] = sparse if self.takes_patches else sparse.whole()
            else:
                upload[name] = self._values(name, values[name], np.True_)
        return upload

    def _changed_rows(self, name: str, tensor: Tensor) -> Tensor | None:
        if tensor.ndim != 2 or len(tensor) < _FEWEST_ROWS:
            return None
        changed: Tensor = np.any(tensor != self._origin(name, np.True_), axis=1)
        return changed if changed.mean() < 0.9 else None

    def _origin(self, name: str, sent: Tensor | np.bool_) -> Tensor:
        like = self.model[name]
        if name not in self.weights:
            return np.zeros((), like.dtype)
        return like if sent is np.True_ else like[sent]

    def _values(self, name: str, array: Array, sent: Tensor | np.bool_) -> Tensor:
        like = self.model[name]
        shape = like.shape
        if sent is not np.True_:
            shape = (int(np.count_nonzero(sent)), *shape[sent.ndim :])
        form = quantised_form(shape, self.precision)
        if name in self.quantised and array.dtype == form[0].name != like.dtype.name:
            change = dequantise(expect_array(name, array, *form), like.dtype, shape)
            values = np.asarray(change + self._origin(name, sent))
        else:
            values = expect_array(name, array, like.dtype, shape)
        if not is_finite_where(values, like if sent is np.True_ else None):
            raise BadMessageError(name, Cause.NOT_FINITE)
        return values


def is_finite_where(tensor: Tensor, before: Tensor | None) -> bool:
    """Tell whether `tensor` is finite, but for what `before` already held of infinity and NaN.

    An attention mask holds infinities on purpose.
    """
    is_finite = np.isfinite(tensor)
    if before is None or is_finite.all():
        return bool(is_finite.all())
    return np.array_equal(tensor[~is_finite], before[~is_finite], equal_nan=True)


def unpack_auxiliary(content: RecordDict, expected: Tensors) -> Tensors:
    """Return the auxiliary tensors in `content`, after checking them against `expected`."""
    record = wire.arrays_in(content).get(AUXILIARY, ArrayRecord())
    try:
        _expect_names(expected, record, ())
        found = {n: expect_array(n, record[n], t.dtype, t.shape) for n, t in expected.items()}
        return {name: _finite(name, tensor) for name, tensor in found.items()}
    except BadMessageError as error:
        detail = f"among its auxiliary tensors, {error.reason.detail}"
        raise BadMessageError(detail, error.reason.cause) from None


def _expect_names(known: Collection[str], whole: Collection[str], more: Collection[str]) -> None:
    for name in known:
        if name not in whole:
            raise BadMessageError(f"the tensor {name} is missing")
    for name in (*whole, *more):
        if name not in known:
            raise BadMessageError(f"the model has no tensor {plain_text(name)[:100]}")


def _unpack_bits(what: str, array: Array, count: int) -> Tensor:
    bits = expect_array(what, array, np.dtype(np.uint8), (-(-count // 8),))
    return np.unpackbits(bits, count=count).view(bool)


def _pack_places(kept: Tensor) -> Tensor:
    """Return a bit for each entry, or the kept entries' numbers if those take fewer bytes."""
    is_sparse = 32 * np.count_nonzero(kept) < kept.size <= 2**32
    return np.flatnonzero(kept).astype(np.uint32) if is_sparse else np.packbits(kept)


def _unpack_places(what: str, array: Array, count: int) -> Tensor:
    if array.dtype != "uint32":
        return _unpack_bits(what, array, count)
    numbers = expect_array(what, array, np.dtype(np.uint32), (min([*array.shape[:1], count]),))
    if (numbers >= count).any() or (numbers[1:] <= numbers[:-1]).any():
        raise BadMessageError(f"{what} are out of range or out of order")
    kept = np.zeros(count, bool)
    kept[numbers] = True
    return kept


def _finite(name: str, tensor: Tensor) -> Tensor:
    if not np.isfinite(tensor).all():
        raise BadMessageError(name, Cause.NOT_FINITE)
    return tensor
