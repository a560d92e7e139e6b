"""Every reader, on altered copies of a clean folder."""

import bz2
import codecs
import gzip
import lzma
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from cvljax.data._files import File
from cvljax.data.images._decoding import open_image
from cvljax.train import InputError
from tests.samples import SAMPLES, noise

TABLES = (".csv", ".tsv")
TEXT = (*TABLES, ".json", ".jsonl", ".txt", ".conllu", ".noun")


def header(change):
    return lambda content: change(content[: (end := content.index(b"\n"))]) + content[end:]


CHANGES = {
    "BOM": (TEXT, lambda x: codecs.BOM_UTF8 + x),
    "CRLF": (TEXT, lambda x: x.replace(b"\n", b"\r\n")),
    "CR": (TEXT, lambda x: x.replace(b"\n", b"\r")),
    "no last newline": (TEXT, bytes.rstrip),
    "blank rows around": (TEXT, lambda x: b"\n" + x + b"\n \n"),
    "blank rows between": (set(TEXT) - {".conllu"}, lambda x: x.replace(b"\n", b"\n\n")),
    "empty cells": ((".csv",), lambda x: x.replace(b"\n", b",,\n,,\n")),
    "semicolons": ((".csv",), lambda x: x.replace(b",", b";")),
    "tabs": ((".csv",), lambda x: x.replace(b",", b"\t")),
    "capital header": ((".csv",), header(bytes.upper)),
    "title": (TABLES, lambda x: b"Exported on 3 May\nby hand\n\n" + x),
}


def files(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


@pytest.fixture(scope="module", params=SAMPLES)
def clean(request, tmp_path_factory):
    sample = SAMPLES[request.param]
    root = sample.make(tmp_path_factory.mktemp("clean") / "data")
    return sample, root, sample.read(root)


def test_text_files_as_people_save_them(clean, tmp_path):
    sample, root, expected = clean
    for name, (endings, change) in CHANGES.items():
        copy = shutil.copytree(root, tmp_path / name / "data")
        for path in (altered := [path for path in files(copy) if path.suffix in endings]):
            path.write_bytes(change(path.read_bytes()))
        assert not altered or sample.read(copy) == expected, name


@pytest.mark.parametrize("ending", [".gz", ".bz2", ".xz"])
def test_compressed_files_with_capital_names(clean, tmp_path, ending):
    sample, root, (fingerprint, _, sizes) = clean
    pack = {".gz": gzip, ".bz2": bz2, ".xz": lzma}[ending].compress
    for path in files(copy := shutil.copytree(root, tmp_path / "data")):
        if path.suffix != ".zip":
            path.with_name(path.name.upper() + ending).write_bytes(pack(path.read_bytes()))
            path.unlink()
    assert sample.read(copy)[::2] == (fingerprint, sizes)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_the_folder_as_an_archive(clean, tmp_path, kind):
    sample, root, expected = clean
    (folder := tmp_path / "data").mkdir()
    archives = [path.name for path in root.glob("*.zip")]
    copy = shutil.copytree(root, tmp_path / "copy", ignore=lambda *_: archives)
    shutil.make_archive(folder / "all", kind, copy)
    for name in archives:
        shutil.copy(root / name, folder)
    assert sample.read(folder) == expected


def test_no_image_is_passed_over(tmp_path):
    sample = SAMPLES["class_folders"]
    assert sum(sample.read(sample.make(tmp_path))[2].values()) == len(files(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (header(lambda x: x + b",label"), "must name each of text, label once"),
        (lambda x: x.replace(b"the good dog", b"the good, good dog", 1), "line 2: 3 fields"),
        (lambda x: x.replace(b"a bad cow", b'"a bad cow', 1), "bad quoting"),
        (lambda x: x.decode().encode("utf-16"), "Save it as UTF-8"),
        (lambda x: x.replace(b"cow", b"c\xf4w"), "line 18: not UTF-8"),
    ],
)
def test_an_ambiguous_table_gets_its_cause(tmp_path, change, message):
    path = SAMPLES["texts"].make(tmp_path) / "reviews.csv"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        SAMPLES["texts"].read(tmp_path)


def opened(image, path, **options):
    image.save(path, **options)
    return np.asarray(open_image(File(path), path.read_bytes())).astype(int)


def test_images_in_other_modes(tmp_path):
    grey, colour = noise(0, 4, 6), Image.new("RGB", (8, 8), (200, 30, 90))
    expected = np.dstack([grey] * 3)
    np.testing.assert_equal(opened(Image.fromarray(grey), tmp_path / "8.png"), expected)
    deep = Image.fromarray(257 * grey.astype(np.uint16))
    np.testing.assert_equal(opened(deep, tmp_path / "16.png"), expected)
    for mode, name in {"CMYK": "a.jpg", "RGBA": "a.png"}.items():
        np.testing.assert_allclose(opened(colour.convert(mode), tmp_path / name), colour, atol=2)
    np.testing.assert_equal(opened(colour.quantize(), tmp_path / "a.gif"), np.asarray(colour))
    clear = Image.new("RGBA", (2, 2), (0, 0, 0, 0))
    assert (opened(clear, tmp_path / "clear.png") == 255).all()


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, ImageOps.mirror),
        (3, lambda x: x.rotate(180)),
        (6, lambda x: x.rotate(90, expand=True)),
        (8, lambda x: x.rotate(-90, expand=True)),
    ],
)
def test_a_cameras_rotation_is_undone(tmp_path, orientation, stored):
    upright = Image.fromarray(np.kron(noise(0, 2, 3), np.ones((8, 8), np.uint8))).convert("RGB")
    (exif := Image.Exif())[0x0112] = orientation
    found = opened(stored(upright), tmp_path / "a.jpg", exif=exif, quality=95)
    np.testing.assert_allclose(found, upright, atol=3)
