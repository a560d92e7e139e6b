"""Files that are too large, or that would run code."""

import gzip
import io
import pickle
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from cvljax.data import _limits
from cvljax.data._files import File
from cvljax.data.images._decoding import open_image
from cvljax.train import InputError
from tests.samples import SAMPLES


def refused(name, root, message):
    with pytest.raises(InputError, match=message):
        SAMPLES[name].read(root)


def test_a_huge_table_is_refused_unread(tmp_path):
    with (SAMPLES["texts"].make(tmp_path) / "reviews.csv").open("r+b") as file:
        file.truncate(_limits.TEXT_BYTES + 1)
    refused("texts", tmp_path, "limit of 2,147,483,648 bytes")


@pytest.mark.parametrize("name", ["texts", "json_lines"])
def test_a_field_may_be_long_but_not_endless(tmp_path, name):
    path = next(SAMPLES[name].make(tmp_path).iterdir())
    clean = path.read_text()
    path.write_text(clean.replace("dog", "o" * 100_000, 1))
    SAMPLES[name].read(tmp_path)
    path.write_text(clean.replace("dog", "o" * 200_000, 1))
    refused(name, tmp_path, r"line \d.*limit of 131,072 characters")


def test_a_line_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "LINE_BYTES", 1000)
    with (SAMPLES["vqa_features"].make(tmp_path) / "features.tsv").open("a") as file:
        file.write("A" * 2000)
    refused("vqa_features", tmp_path, "line 41, has more than the limit")


@pytest.mark.parametrize("read", [File.read, File.digest, lambda file: list(file.lines())])
def test_a_file_made_to_fill_the_memory(tmp_path, monkeypatch, read):
    monkeypatch.setattr(_limits, "_ANY_EXPANSION", 2**16)
    (path := tmp_path / "a.gz").write_bytes(gzip.compress((b" " * 999 + b"\n") * 4000))
    with pytest.raises(InputError, match="once unpacked"):
        read(File(path))


def test_an_image_is_measured_before_it_is_decoded():
    Image.new("L", (1, 1)).save(stream := io.BytesIO(), "PNG")
    png = stream.getvalue()
    for side in (13_100, 100_000):
        header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
        content = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
        with pytest.raises(InputError, match=r"limit of [\d,]+ pixels"):
            open_image(File(Path("a.png")), content)


def test_arrays_that_only_claim_to_be_huge(tmp_path):
    root = SAMPLES["vgg_features"].make(tmp_path / "h5")
    with h5py.File(root / "train" / "ours_images_single_sm0.h5", "w") as file:
        file.create_dataset("dataset", (10**6, 10**6), "f4", chunks=(10, 10))
    refused("vgg_features", root, "more than the limit")
    with (SAMPLES["features"].make(tmp_path / "npy") / "features.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)}
        np.lib.format.write_array_header_1_0(file, header)
    refused("features", tmp_path / "npy", "cut short")


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.save(SAMPLES["features"].make(tmp_path / "a") / "features.npy", np.array([Marker()]))
    refused("features", tmp_path / "a", "Python objects")
    root = SAMPLES["vgg_features"].make(tmp_path / "b")
    (root / "train" / "ours_images_single_sm0.objects").write_bytes(pickle.dumps(Marker()))
    refused("vgg_features", root, "not a pickled NumPy array")
    assert not (tmp_path / "ran").exists()
