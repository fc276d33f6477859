import gzip
import hashlib
from dataclasses import replace

import numpy as np
import pytest

from task.common.errors import DataError
from task.data.named.idx import FILES, MNIST
from tests.support.web import serving, skip_retry_pauses

IMAGES = (np.arange(5 * 28 * 28) % 256).astype(np.uint8).reshape(5, 28, 28)
LABELS = np.array([3, 1, 4, 1, 5], np.uint8)


def write_files(folder, zipped=True):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / (f"{name}.gz" if zipped else name) for name in FILES]
    for path, array in zip(paths, (IMAGES[:3], LABELS[:3], IMAGES[3:], LABELS[3:]), strict=True):
        content = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )
        path.write_bytes(gzip.compress(content) if zipped else content)
    return paths


@pytest.fixture
def source(tmp_path, monkeypatch):
    skip_retry_pauses(monkeypatch)
    md5s = tuple(hashlib.md5(p.read_bytes()).hexdigest() for p in write_files(tmp_path / "web"))
    with serving(tmp_path / "web") as url:
        yield replace(MNIST, url=url, md5s=md5s)


@pytest.mark.parametrize(("folder", "zipped"), [("", True), ("mnist", True), ("MNIST/raw", False)])
def test_files_are_found_where_people_keep_them(source, folder, zipped, tmp_path):
    write_files(tmp_path / "data" / folder, zipped)
    dataset = replace(source, url=f"{source.url}nowhere/").load(tmp_path / "data")
    np.testing.assert_array_equal(dataset.inputs[:, 0], IMAGES)
    assert dataset.labels.codes.tolist() == LABELS.tolist()
    scaled = dataset.spec.model_inputs(dataset.inputs)
    assert (scaled.min(), scaled.max()) == (-1, 1)


def test_missing_files_are_downloaded(source, tmp_path):
    assert source.load(tmp_path / "data").labels.codes.tolist() == LABELS.tolist()
    assert len(list((tmp_path / "data/mnist").iterdir())) == 4


def test_a_wrong_download_is_not_kept(source, tmp_path):
    with pytest.raises(DataError, match="published checksum"):
        replace(source, md5s=MNIST.md5s).load(tmp_path / "data")
    assert not list((tmp_path / "data").rglob("*"))


def test_without_the_download_the_error_says_what_to_put_where(source, tmp_path):
    with pytest.raises(DataError, match=rf"put {FILES[0]}\.gz.* in {tmp_path}/data/mnist"):
        replace(source, url=f"{source.url}nowhere/").load(tmp_path / "data")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_file_is_named(source, zipped, tmp_path):
    path = write_files(tmp_path / "data", zipped)[2]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=FILES[2]):
        source.load(tmp_path / "data")
