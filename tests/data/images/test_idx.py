import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pytest

from cvljax.data import open_data
from cvljax.data.images import read_grey
from cvljax.train import InputError
from tests.files import idx, write_mnist

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def read_mnist(root):
    with open_data(root) as reading:
        return dict(zip(("train", "test"), read_grey(reading, 10), strict=True))


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        (IMAGES, bytes),
        (f"{IMAGES}.gz", gzip.compress),
        (f"{IMAGES}.gz", bytes),
        (f"{IMAGES}.bz2", bz2.compress),
        (f"{IMAGES}.xz", lzma.compress),
        ("Train-Images.idx3-ubyte", bytes),
    ],
)
def test_names_depths_and_compression(tmp_path, name, pack):
    pixels, labels = write_mnist(tmp_path / "a" / "b")
    (tmp_path / "a" / "b" / IMAGES).unlink()
    (tmp_path / name).write_bytes(pack(idx(pixels)))
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    np.testing.assert_equal(read_mnist(tmp_path)["train"], (pixels, labels))


def test_a_zip_beside_its_unpacked_copy(tmp_path):
    pixels, _ = write_mnist(tmp_path / "raw")
    with zipfile.ZipFile(tmp_path / "mnist.zip", "w") as archive:
        for path in (tmp_path / "raw").iterdir():
            archive.writestr(f"{path.name}.gz", gzip.compress(path.read_bytes()))
    for root in (tmp_path, tmp_path / "mnist.zip"):
        np.testing.assert_equal(read_mnist(root)["test"].pixels, pixels)


def test_the_names_of_emnist(tmp_path):
    write_mnist(tmp_path)
    expected = read_mnist(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / f"emnist-digits-{path.name.replace('t10k', 'test')}")
    np.testing.assert_equal(read_mnist(tmp_path), expected)


def test_two_data_sets_are_not_mixed_up(tmp_path):
    write_mnist(tmp_path / "digits")
    write_mnist(tmp_path / "fashion", 13)
    with pytest.raises(InputError, match=r"(?s)Different files.*digits.*fashion"):
        read_mnist(tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda b: b[:-20], "cut short in record 11 of 12"),
        (IMAGES, lambda b: b"", "cut short"),
        (IMAGES, lambda b: b + b"xx", "2 bytes after"),
        (IMAGES, lambda b: b"<html>" + b, "not an IDX file"),
        (IMAGES, lambda b: gzip.compress(b)[:-30], "cut short"),
        (IMAGES, lambda b: idx(np.zeros((11, 4, 4), np.uint8)), "11 images, but .* 12 labels"),
        (LABELS, lambda b: b[:-1] + b"\x0c", "record 12: label 12"),
    ],
)
def test_damage_is_named(tmp_path, name, damage, message):
    write_mnist(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_mnist(tmp_path)


def test_the_official_files(shared):
    sets = read_mnist(shared("data/mnist"))
    assert sets["train"].pixels.shape == (60_000, 28, 28)
    assert sets["test"].labels[:5].tolist() == [7, 2, 1, 0, 4]
