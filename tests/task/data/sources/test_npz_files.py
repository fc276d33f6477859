"""The arrays of an .npz file become the right kind of input, or are refused."""

import zipfile

import numpy as np
import pytest

from novalayer import NovalayerError
from tests.support.patients import load

LABELS = np.arange(12) % 2 * 5 + 1


@pytest.mark.parametrize(
    ("arrays", "kind", "shape", "classes"),
    [
        ({"X": np.eye(12)[:, :3], "y": LABELS}, "features", (3,), ("1", "6")),
        (
            {"x": np.zeros((12, 8, 9, 3), np.uint8), "y": LABELS[:, None] * 1.0},
            "images",
            (3, 8, 9),
            ("1", "6"),
        ),
        (
            {"images": np.zeros((12, 8, 8)), "labels": np.eye(2)[LABELS % 2]},
            "arrays",
            (1, 8, 8),
            ("0", "1"),
        ),
        (
            {
                "x_train": np.zeros((12, 2, 9)),
                "y_train": ["a", "b"] * 6,
                "x_test": np.ones((1, 2, 9)),
                "y_test": ["b"],
            },
            "arrays",
            (2, 9),
            ("a", "b"),
        ),
    ],
    ids=range(4),
)
def test_the_arrays_shape_and_type_decide_the_kind_of_input(arrays, kind, shape, classes, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    spec = load(tmp_path / "data.npz", clients=2).spec
    assert (spec.kind, spec.input_shape, spec.classes) == (kind, shape, classes)


@pytest.mark.parametrize("dtype", ["i1", "u8", ">i4", "f4"])
def test_labels_of_any_number_type_give_the_same_classes(dtype, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.eye(12)[:, :3], y=LABELS.astype(dtype))
    assert load(tmp_path / "data.npz", clients=2).spec.classes == ("1", "6")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([Trap()] * 12), "y": LABELS}, r"pickled objects.*np\.savez"),
        ({"x": np.zeros((12, 3)), "y": LABELS[1:]}, r"y has the shape \(11,\)"),
        (
            {"x": np.full((12, 3, 3), np.nan), "y": LABELS},
            r"x\[0\] holds a number that is not finite",
        ),
        ({"a": LABELS}, "has the arrays a"),
    ],
    ids=range(4),
)
def test_a_bad_npz_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(NovalayerError, match=message):
        load(tmp_path / "data.npz", clients=2)


def test_pickled_objects_are_told_from_other_faults_by_the_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "objects.npz", "w") as archive:
        archive.writestr("notes.txt", "no array")
        with archive.open("x.npy", "w") as file:
            np.lib.format.write_array(file, np.array([(Trap(),)], [("a", object)]), version=(2, 0))
    with pytest.raises(NovalayerError, match="holds pickled objects"):
        load(tmp_path / "objects.npz")
    # NumPy's refusal of a long header mentions pickles too.
    np.savez(tmp_path / "wide.npz", x=np.zeros(1, [(f"field{i}", float) for i in range(999)]))
    with pytest.raises(NovalayerError, match=r"not an \.npz file that can be read"):
        load(tmp_path / "wide.npz")
