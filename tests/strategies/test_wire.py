import io
import pickle

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, from_dtype

from strategies.masks import Masked
from strategies.wire import BadMessageError, pack_upload, payload_bytes, unpack_upload

DTYPES = st.sampled_from([np.dtype(name) for name in ("f2", "f4", "f8", "i8", "u1", "?")])


@st.composite
def tensors(draw):
    dtype, shape = draw(DTYPES), draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    finite = from_dtype(dtype, allow_nan=False, allow_infinity=False)
    return draw(arrays(dtype, shape, elements=finite))


@given(tensors(), st.booleans())
def test_whole_tensors_arrive_bit_for_bit(tensor, transposed):
    tensor = tensor.T if transposed else tensor
    arrived = unpack_upload(RecordDict(pack_upload({"w": tensor})), {"w": tensor}, False)["w"]
    assert (arrived.dtype, arrived.shape) == (tensor.dtype, tensor.shape)
    assert arrived.tobytes() == tensor.tobytes()


@given(tensors(), st.data())
def test_masked_tensors_arrive_bit_for_bit_and_cost_only_what_is_kept(tensor, data):
    kept = data.draw(arrays(bool, tensor.shape))
    content = RecordDict(pack_upload({"w": Masked(kept, tensor[kept])}))
    arrived = unpack_upload(content, {"w": tensor}, True)["w"]
    np.testing.assert_array_equal(arrived.kept, kept)
    assert arrived.values.tobytes() == tensor[kept].tobytes()
    assert payload_bytes(content) == tensor[kept].nbytes + -(-tensor.size // 8) + 2 * 128


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (npy(np.ones(5, np.float32)), "not what it declares"),
        (npy(np.ones(4, np.float64)), "not what it declares"),
        (npy(np.ones(4, np.float32))[:-1], "not an array"),
        (npy(np.array([{}], object)), "not an array"),
        (pickle.dumps(np.ones(4, np.float32)), "not an array"),
        (npy(np.ones(9999, np.float32)), "more than the model allows"),
        (npy(np.full(4, np.inf, np.float32)), "not finite"),
    ],
    ids=range(7),
)
def test_the_bytes_count_and_not_the_declaration(data, cause):
    record = ArrayRecord({"w": Array("float32", (4,), "numpy.ndarray", data)})
    with pytest.raises(BadMessageError, match=cause):
        unpack_upload(RecordDict({"values": record}), {"w": np.ones(4, np.float32)}, True)


@pytest.mark.parametrize(
    ("values", "allowed", "cause"),
    [(3, True, r"\(3,\), not float64\(2,\)"), (2, False, "no masks")],
)
def test_a_mask_must_be_allowed_and_match_its_values(values, allowed, cause):
    upload = pack_upload({"w": Masked(np.array([True, False, True]), np.ones(values))})
    with pytest.raises(BadMessageError, match=cause):
        unpack_upload(RecordDict(upload), {"w": np.ones(3)}, allowed)
