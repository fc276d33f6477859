"""Packs headers and tensors into Flower's records, and unpacks them without trusting them."""

import hashlib
import io
import math
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from numpy.lib import format as npy
from pydantic import ValidationError

from strategies.protocol.header import Header, plain_text
from strategies.protocol.messages import PROTOCOL, Report
from strategies.protocol.reasons import BadMessageError
from task.common import Tensor, Tensors
from task.common.buffers import offset_in, owner_of
from task.common.storage import bfloat16, checksum

HEADER, MODEL, CONFIG = "novalayer", "arrays", "config"
VALUES, MASKS, ROWS, PLACES, AUXILIARY = "values", "masks", "rows", "places", "auxiliary"
MASKED_VECTOR = "masked"
UPLOADED = {VALUES, MASKS, ROWS, PLACES, AUXILIARY, MASKED_VECTOR}
SUMMED = "summed"
"""Stands in a simulated client's reply for an update that its worker has added to others."""

Records = dict[str, ArrayRecord]
HeaderT = TypeVar("HeaderT", bound=Header)

_MAX_HEADER_CHARACTERS = 1 << 23
_SCALAR_BYTES = 8
_MAX_NPY_HEADER_BYTES = 1024
_NPY_PREFIX_BYTES = 10  # The last two give the length of the rest of the header.


class Reply(NamedTuple):
    """A client's reply, with its header parsed."""

    report: Report
    content: RecordDict

    @property
    def counted_bytes(self) -> int:
        """Its share of a round's `bytes_up`: tensors, scalars, and the keys of secure sums."""
        report = self.report
        scalars = report.training.scalars if report.training else {}
        keys = filter(None, (*report.offers.values(), report.answer))
        tensors = payload_bytes(a for key, a in arrays_in(self.content).items() if key in UPLOADED)
        if isinstance(summed := self.content.get(SUMMED), MetricRecord):
            tensors += cast(int, summed["bytes"])
        return tensors + _SCALAR_BYTES * len(scalars) + sum(map(header_bytes, keys))

    @property
    def scoring_bytes(self) -> int:
        """Those of the `counted_bytes` that only scoring needs: the keys for a sum of scores."""
        offer = self.report.offers.get("scores")
        return header_bytes(offer) if offer else 0


def header_bytes(header: Header) -> int:
    """Count the bytes of a header as JSON."""
    return len(header.model_dump_json())


def pack_header(header: Header) -> ConfigRecord:
    """Return a header as a Flower record, with the version of the protocol."""
    return ConfigRecord({"protocol": PROTOCOL, "json": header.model_dump_json()})


class HeaderPacker:
    """Packs headers, and reuses the last record for an equal one, so a batch sends it once."""

    def __init__(self) -> None:
        self._last: tuple[Header, ConfigRecord] | None = None

    def pack(self, header: Header) -> ConfigRecord:
        """Return what `pack_header` does."""
        if self._last is None or vars(self._last[0]) != vars(header):
            self._last = header, pack_header(header)
        return self._last[1]


def unpack_header(content: RecordDict, kind: type[HeaderT], record: str = HEADER) -> HeaderT:
    """Parse the header in `record`, or raise `BadMessageError` with the cause."""
    found = content.get(record)
    text = found.get("json") if isinstance(found, ConfigRecord) else None
    if found is None or not isinstance(text, str):
        raise BadMessageError("the message has no novalayer header")
    if found.get("protocol") != PROTOCOL:
        raise BadMessageError(
            f"the sender speaks protocol {plain_text(str(found.get('protocol')))[:20]} and the "
            f"receiver protocol {PROTOCOL}: install the same novalayer release on both"
        )
    if len(text) > _MAX_HEADER_CHARACTERS or len(found) != 2:
        raise BadMessageError("the header is too large")
    try:
        return cast(HeaderT, _parse(kind, text))
    except ValidationError as error:
        first = error.errors()[0]
        problem = plain_text(f"{'.'.join(map(str, first['loc']))} {first['msg']}")
        raise BadMessageError(f"the header is invalid: {problem}") from None


@lru_cache(maxsize=16)
def _parse(kind: type[Header], text: str) -> Header:
    """The clients of a batch share a header, and each reads its own more than once."""
    return kind.model_validate_json(text)


def arrays_in(content: RecordDict) -> Records:
    """Return a message's array records. Flower's `array_records` is slow, and makes a cycle."""
    return {key: record for key, record in content.items() if isinstance(record, ArrayRecord)}


def pack_model(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    """Return named tensors as a Flower record."""
    record = ArrayRecord()  # Given the arrays, it would make each of them anew.
    for name, tensor in tensors.items():
        record[name] = _as_array(np.asarray(tensor, order="C"))
    return record


def _as_array(tensor: Tensor) -> Array:
    """Convert a tensor to a Flower `Array`, reusing its bytes if `unpack_model` gave it."""
    name, header = _describe(tensor.dtype, tensor.shape)
    data = owner_of(tensor)
    is_unpacked = (
        isinstance(data, bytes)
        and len(data) == len(header) + tensor.nbytes
        and data.startswith(header)
        and offset_in(data, tensor) == len(header)
    )
    if not is_unpacked:
        data = b"".join([header, tensor.reshape(-1).view(np.uint8).data])
    return Array(name, tensor.shape, "numpy.ndarray", data)


@lru_cache(maxsize=1024)
def _describe(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[str, bytes]:
    """Return the name of the dtype, and the header of NumPy's format."""
    stream = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(stream, fields)
    return str(dtype), stream.getvalue()


def unpack_model(record: ArrayRecord) -> Tensors:
    """Return read-only views of the record's bytes."""
    return {name: _view(name, array) for name, array in record.items()}


def flatten(records: Records) -> Tensors:
    """Name each tensor RECORD/NAME, so that one file can hold them all."""
    return {f"{k}/{n}": t for k, record in records.items() for n, t in unpack_model(record).items()}


def unflatten(tensors: Tensors) -> Records:
    """Undo `flatten`."""
    records = {VALUES: ArrayRecord()}
    for path, tensor in tensors.items():
        key, _, name = path.partition("/")
        records.setdefault(key, ArrayRecord())[name] = Array(tensor)
    return records


def payload_bytes(records: Iterable[ArrayRecord]) -> int:
    """Count the bytes of the tensors and masks, as they are serialised."""
    return sum(len(array.data) for record in records for array in record.values())


def packed_bytes(tensors: Mapping[str, Tensor]) -> int:
    """Return the `payload_bytes` of these tensors, without packing them."""
    return sum(len(_describe(t.dtype, t.shape)[1]) + t.nbytes for t in tensors.values())


def signature(tensors: Mapping[str, Tensor]) -> str:
    """Return a digest of the tensors' names, dtypes and shapes."""
    return _signature(tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()))


@lru_cache(maxsize=4)
def _signature(forms: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> str:
    shapes = sorted((name, dtype.name, shape) for name, dtype, shape in forms)
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def digest(tensors: Mapping[str, Tensor], names: Collection[str]) -> str:
    """Return a digest of the named tensors' values. With no names, it is empty."""
    return checksum({name: tensors[name] for name in names}, {}) if names else ""


def expect_array(name: str, array: Array, dtype: np.dtype, shape: tuple[int, ...]) -> Tensor:
    """Return a read-only view of `array`, or raise `BadMessageError` if it has another form."""
    if len(array.data) > math.prod(shape) * dtype.itemsize + _MAX_NPY_HEADER_BYTES:
        raise BadMessageError(f"{name} has {len(array.data)} bytes, more than the model allows")
    tensor = _view(name, array)
    if tensor.dtype != dtype or tensor.shape != shape:
        raise BadMessageError(f"{name} is {tensor.dtype}{tensor.shape}, not {dtype}{shape}")
    return tensor


def _view(name: str, array: Array) -> Tensor:
    """Read the bytes themselves: Flower does not hold them to the declared shape and dtype."""
    start = _NPY_PREFIX_BYTES + int.from_bytes(array.data[8:_NPY_PREFIX_BYTES], "little")
    try:
        shape, fortran_order, dtype = _npy_header(bytes(array.data[:start]))
        if array.dtype == "bfloat16" and dtype == "V2":  # NumPy's format has no name for it.
            dtype = bfloat16()
        flat = np.frombuffer(array.data, dtype, offset=start)
        tensor = flat.reshape(shape, order="F" if fortran_order else "C")
    except Exception:  # NumPy's header parser raises many kinds of error on damaged text.
        raise BadMessageError(f"the bytes of {name} are not an array") from None
    if tensor.shape != tuple(array.shape) or _describe(dtype, shape)[0] != array.dtype:
        raise BadMessageError(f"{name} is not what it declares")
    return tensor


@lru_cache(maxsize=256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """NumPy compiles a header to read it, and every message repeats the same few."""
    stream = io.BytesIO(header)
    npy.read_magic(stream)
    return npy.read_array_header_1_0(stream)
