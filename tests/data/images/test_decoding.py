"""Whatever picture Pillow can decode is read."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, PngImagePlugin, features

from cvljax.data._files import File
from cvljax.data.images import decode, is_image
from cvljax.train import InputError

# Its top is dark, so a wrong turn shows.
LEVELS = np.repeat(np.array([0, 255], np.uint8), 128).reshape(16, 16)
PICTURE = Image.fromarray(LEVELS)


def read(path):
    file = File(path)
    assert is_image(file)
    return decode(file, file.read(), 16)


def assert_shows(path, levels=LEVELS):
    assert np.abs(read(path).astype(int) - levels[..., None]).mean() < 4


@pytest.mark.parametrize(
    ("name", "kind", "mode"),
    [
        ("a.jfif", "JPEG", "RGB"),
        ("a.JPE", "JPEG", "CMYK"),
        ("a", "JPEG", "L"),
        ("a.jpg?size=large", "PNG", "P"),
        ("a.jpg", "WEBP", "RGBA"),
        ("a.tif", "TIFF", "CMYK"),
        ("a.tiff", "TIFF", "1"),
        ("a.tif", "TIFF", "LAB"),
        ("a.png", "PNG", "LA"),
        ("a.ppm", "PPM", "RGB"),
        ("a.tga", "TGA", "RGB"),
        ("a.jp2", "JPEG2000", "RGB"),
        ("a.avif", "AVIF", "RGB"),
    ],
)
def test_formats_and_modes(tmp_path, name, kind, mode):
    if kind == "AVIF" and "avif" not in features.get_supported():
        pytest.skip("This Pillow has no AVIF.")
    PICTURE.convert("RGB").convert(mode).save(tmp_path / name, kind)
    assert_shows(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("a.png", np.uint16([0x2000, 0x8000]), [32, 128]),
        ("a.pgm", np.uint16([0x2000, 0x8000]), [32, 128]),
        ("a.tif", np.float32([0.2, 0.6]), [51, 153]),
        ("a.tif", np.float32([-3, 7]), [0, 255]),
        ("a.tif", np.int32([-1000, 3000]), [0, 255]),
    ],
)
def test_levels_of_more_than_eight_bits(tmp_path, name, values, expected):
    Image.fromarray(values[LEVELS // 255]).save(tmp_path / name)
    assert_shows(tmp_path / name, np.array(expected)[LEVELS // 255])


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize("tag", [0x011A, 0x0128, 0x0131, 0x8769, 0x8825])
@pytest.mark.parametrize("kind", [2, 7, 11])
def test_a_mistyped_tag_leaves_the_orientation(tmp_path, name, tag, kind):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 3)
    entries += struct.pack("<HHI4s", tag, kind, 1 if kind == 11 else 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    PICTURE.save(tmp_path / name, exif=exif)
    assert_shows(tmp_path / name, LEVELS[::-1])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_every_orientation(tmp_path, name, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray(levels).save(tmp_path / name, exif=exif)
    upright = levels.T if orientation > 4 else levels
    rows, columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    assert_shows(tmp_path / name, upright[:: 1 - 2 * rows, :: 1 - 2 * columns])


def test_metadata_that_pillow_refuses(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("note", "x" * 2**21, zip=True)
    PICTURE.save(tmp_path / "a.png", pnginfo=text)
    assert_shows(tmp_path / "a.png")
    PICTURE.save(jpeg := io.BytesIO(), "JPEG")
    profile = b"\xff\xe2\0\x0eICC_PROFILE\0"
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8" + profile + jpeg.getvalue()[2:])
    assert_shows(tmp_path / "a.jpg")


def test_damaged_pixels_and_other_files(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"a\.jpg cannot be decoded"):
        read(path)
    for name in ("LICENSE", "a.h5", "a.eps", "a.pdf"):
        (tmp_path / name).write_text("%!PS")
        assert not is_image(File(tmp_path / name))
