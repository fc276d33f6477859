"""Packs headers and tensors into Flower's records, and unpacks them without trusting them."""

import hashlib
import io
import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.lib import format as npy
from pydantic import ValidationError

from strategies.algorithm import Upload
from strategies.masks import Masked
from strategies.protocol import PROTOCOL, Header, plain_text
from task.storage import Tensor, Tensors

HEADER, MODEL, CONFIG, VALUES, MASKS = "novalayer", "arrays", "config", "values", "masks"

HeaderT = TypeVar("HeaderT", bound=Header)

_MAX_HEADER_CHARACTERS = 1 << 23
_MAX_NPY_HEADER_BYTES = 1024


class BadMessageError(ValueError):
    """A message is not what the protocol allows. The text completes "it was dropped because"."""


class NotFiniteError(BadMessageError):
    pass


def pack_header(header: Header) -> ConfigRecord:
    return ConfigRecord({"protocol": PROTOCOL, "json": header.model_dump_json()})


def unpack_header(content: RecordDict, kind: type[HeaderT], record: str = HEADER) -> HeaderT:
    found = content.get(record)
    if not isinstance(found, ConfigRecord) or not isinstance(text := found.get("json"), str):
        raise BadMessageError("the message has no novalayer header")
    if (protocol := found.get("protocol")) != PROTOCOL:
        raise BadMessageError(
            f"the sender speaks protocol {plain_text(str(protocol))[:20]} and the receiver "
            f"protocol {PROTOCOL}: install the same novalayer release on both"
        )
    if len(text) > _MAX_HEADER_CHARACTERS or len(found) != 2:
        raise BadMessageError("the header is too large")
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise BadMessageError(
            plain_text(f"the header is invalid: {field} {first['msg']}")
        ) from None


def pack_model(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(t, order="C")) for name, t in tensors.items()})


def unpack_model(record: ArrayRecord) -> Tensors:
    """Return read-only views of the record's bytes."""
    return {name: _view(name, array) for name, array in record.items()}


def pack_upload(upload: Upload) -> dict[str, ArrayRecord]:
    """A masked tensor travels as one bit per entry and its kept values."""
    values = {n: t.values if isinstance(t, Masked) else t for n, t in upload.items()}
    masks = {n: np.packbits(t.kept) for n, t in upload.items() if isinstance(t, Masked)}
    return {VALUES: pack_model(values)} | ({MASKS: pack_model(masks)} if masks else {})


def unpack_upload(content: RecordDict, model: Mapping[str, Tensor], masks_allowed: bool) -> Upload:
    """Return the upload in `content`, after checking all of it against `model`."""
    values, masks = content.get(VALUES), content.get(MASKS, ArrayRecord())
    if not isinstance(values, ArrayRecord) or not isinstance(masks, ArrayRecord):
        raise BadMessageError("the reply holds no tensors")
    if missing := [name for name in model if name not in values]:
        raise BadMessageError(f"the tensor {missing[0]} is missing")
    if unknown := [name for name in (*values, *masks) if name not in model]:
        raise BadMessageError(f"the model has no tensor {plain_text(unknown[0])[:100]}")
    if masks and not masks_allowed:
        raise BadMessageError("this algorithm takes no masks")

    upload: dict[str, Tensor | Masked] = {}
    for name, like in model.items():
        kept = _unpack_mask(name, masks[name], like) if name in masks else None
        shape = like.shape if kept is None else (int(np.count_nonzero(kept)),)
        tensor = _expect(name, values[name], like.dtype, shape)
        if not np.isfinite(tensor).all():
            raise NotFiniteError(f"{name} is not finite")
        upload[name] = tensor if kept is None else Masked(kept, tensor)
    return upload


def payload_bytes(content: RecordDict) -> int:
    """Count the bytes of the tensors and masks, as they are serialised."""
    return sum(len(a.data) for record in content.array_records.values() for a in record.values())


def signature(tensors: Mapping[str, Tensor]) -> str:
    shapes = sorted((name, tensor.dtype.name, tensor.shape) for name, tensor in tensors.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()


def _unpack_mask(name: str, array: Array, like: Tensor) -> Tensor:
    bits = _expect(f"the mask of {name}", array, np.dtype(np.uint8), (-(-like.size // 8),))
    return np.unpackbits(bits, count=like.size).view(bool).reshape(like.shape)


def _expect(name: str, array: Array, dtype: np.dtype, shape: tuple[int, ...]) -> Tensor:
    if len(array.data) > math.prod(shape) * dtype.itemsize + _MAX_NPY_HEADER_BYTES:
        raise BadMessageError(f"{name} has {len(array.data)} bytes, more than the model allows")
    tensor = _view(name, array)
    if tensor.dtype != dtype or tensor.shape != shape:
        raise BadMessageError(f"{name} is {tensor.dtype}{tensor.shape}, not {dtype}{shape}")
    return tensor


def _view(name: str, array: Array) -> Tensor:
    """Read the bytes themselves: Flower does not hold them to the declared shape and dtype."""
    stream = io.BytesIO(array.data)
    try:
        npy.read_magic(stream)
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
        flat = np.frombuffer(array.data, dtype, offset=stream.tell())
        tensor = flat.reshape(shape, order="F" if fortran_order else "C")
    except Exception:  # NumPy's header parser raises many kinds of error on damaged text.
        raise BadMessageError(f"the bytes of {name} are not an array") from None
    if tensor.shape != tuple(array.shape) or str(tensor.dtype) != array.dtype:
        raise BadMessageError(f"{name} is not what it declares")
    return tensor
