"""Damaged copies of every sample are either read, or refused with a message."""

import os
import random
import re

import numpy as np
import pytest

from cvljax.train import InputError
from tests.samples import SAMPLES

PIECES = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"'(),-.09:;[\\]_{|}\xff"),
    *(b"null", b"[]", b"{}", b"true", b"NaN", b"1e999", b"-1", b"9" * 5000, b"[" * 5000),
    *(rb"\ud800", rb"\u0000", b"\xff\xff\xff\xff", b"\0\0\0\0", b"\x1f\x8b", b"<br>"),
    *(text.encode() for text in ("\u2028", "\xa0", "\xb2", "\u0130", "\u0663")),
]
ROUNDS = int(os.environ.get("CVLJAX_FUZZ", "12"))


def mutate(content, rng):
    tokens = [x.span() for x in re.finditer(rb'\w+|"[^"]*"|\S', content[:4000])] or [(0, 0)]
    anywhere = rng.randrange(min(len(content), rng.choice([150, 10**9])) + 1)
    start, stop = rng.choice([rng.choice(tokens), (anywhere, anywhere + rng.choice([0, 1, 4]))])
    if rng.random() < 0.1:
        return content[:start]
    pieces = [b"", rng.randbytes(stop - start), content[start:stop] * 2, *rng.sample(PIECES, 5)]
    return content[:start] + rng.choice(pieces) + content[stop:]


def count_refusals(name, root, seeds):
    sample, refused = SAMPLES[name], 0
    sample.make(root)
    # One file of each kind, or the images would crowd out the tables.
    paths = list({re.sub(r"\d", "", p.name): p for p in sorted(root.rglob("*.*"))}.values())
    paths = paths or sorted(root.iterdir())
    for seed in seeds:
        rng = random.Random(f"{name} {seed}")
        content = clean = (path := rng.choice(paths)).read_bytes()
        for _ in range(rng.choice([1, 1, 2, 5])):
            content = mutate(content, rng)
        path.write_bytes(content)
        try:
            sample.read(root)
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"Round {seed}, in {path.name}")
            raise
        path.write_bytes(clean)
    return refused


@pytest.mark.parametrize("name", SAMPLES)
def test_no_damage_gives_a_traceback(name, tmp_path):
    assert count_refusals(name, tmp_path / "data", range(ROUNDS))


def test_labels_that_are_no_unicode(tmp_path):
    (SAMPLES["features"].make(tmp_path) / "labels.csv").unlink()
    np.save(tmp_path / "labels.npy", np.full(200, 2**31, np.uint32).view("U1"))
    with pytest.raises(InputError, match="not Unicode"):
        SAMPLES["features"].read(tmp_path)


def test_an_hdf5_file_with_an_impossible_address(tmp_path):
    path = SAMPLES["vgg_features"].make(tmp_path) / "train" / "ours_images_single_sm0.h5"
    # The superblock's address of the driver's information.
    path.write_bytes(path.read_bytes()[:48] + b"\0" + path.read_bytes()[49:])
    with pytest.raises(InputError, match="not an HDF5 file"):
        SAMPLES["vgg_features"].read(tmp_path)
