import collections
import gzip
import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from cvljax.data._files import File
from cvljax.data._reading import Reading
from cvljax.data.images import decode, to_patches
from cvljax.data.vqa import _features
from cvljax.data.vqa._scenes import SHAPES, generate_scenes
from cvljax.train import InputError
from tests.files import features_of, tsv_line, write_tsv


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CVLJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "regions"


def read(path):
    return _features.read_features([File(path)], Reading(path))


def test_sizes_come_from_the_file_and_short_images_are_padded(tmp_path):
    write_tsv(tmp_path / "a.tsv")
    regions = read(tmp_path / "a.tsv")
    assert (regions.most, regions.width) == (3, 5)
    features, mask = regions.gather(np.array([regions.index["2"], regions.index["39"]]), 3)
    np.testing.assert_equal(features, [features_of(2), np.pad(features_of(39), ((0, 1), (0, 0)))])
    assert mask.tolist() == [[True] * 3, [True, True, False]]
    assert regions.boxes[0].tolist() == [0, 0.25, 0.5, 1]
    everything = np.concatenate([features_of(image) for image in range(40)])
    expected = everything.mean(0), everything.var(0)
    np.testing.assert_allclose(regions.moments(np.arange(40)), expected, atol=1e-6)


def test_variations_give_the_same_store(tmp_path):
    write_tsv(tmp_path / "a.tsv")
    header = "\ufeffimage_id\timage_w\timage_h\tnum_boxes\tboxes\tfeatures\n"
    text = header + "\n".join(tsv_line(image) for image in [*range(39, -1, -1), 5])
    (tmp_path / "b.tsv.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode()))
    assert read(tmp_path / "a.tsv").fingerprint == read(tmp_path / "b.tsv.gz").fingerprint


def test_a_file_is_read_once_unless_it_or_its_store_changes(tmp_path, cache, monkeypatch):
    path, parsed, parse = tmp_path / "a.tsv", [], _features._parse
    monkeypatch.setattr(_features, "_parse", lambda *args: parsed.append(1) or parse(*args))
    write_tsv(path, [1, 2])
    first = read(path).fingerprint
    assert (read(path).fingerprint, len(parsed)) == (first, 2)
    next(cache.glob("*/features")).write_bytes(b"cut")
    assert (read(path).fingerprint, len(parsed)) == (first, 4)
    write_tsv(path, [1, 2, 3])
    assert read(path).fingerprint != first


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "big.tsv"
    path.write_text("".join(tsv_line(i, np.ones((36, 512), np.float32)) for i in range(200)))
    tracemalloc.start()
    regions = read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < regions.features.nbytes / 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (tsv_line(1)[:-8], "features is cut short"),
        (tsv_line(1)[:30], "5 tab-separated fields"),
        (tsv_line(1).replace("\t2\t", "\t3\t"), "boxes has 8 numbers"),
        (tsv_line(1).replace("\t2\t", "\tx\t"), "num_boxes must be a positive integer"),
        (tsv_line(1, np.ones((2, 4), np.float32)), "the features are 4 wide"),
        (tsv_line(1, np.full((2, 5), np.nan, np.float32)), "features holds NaN"),
        (tsv_line(0, features_of(1)), "image 0 came before"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named_and_leaves_no_store(tmp_path, cache, line, message):
    (tmp_path / "a.tsv").write_text(tsv_line(0) + line)
    with pytest.raises(InputError, match=f"a.tsv, line 2: {message}"):
        read(tmp_path / "a.tsv")
    assert not list(cache.glob("*/"))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        saved(Image.new("L", (5, 3), 128)),
        saved(Image.new("I;16", (5, 3), 128 * 256)),
        saved(Image.new("RGBA", (5, 3), (0, 0, 0, 127))),
        saved(Image.new("CMYK", (5, 3), (127, 127, 127, 0)), "JPEG"),
    ],
    ids=["grey", "16 bits", "transparent", "cmyk"],
)
def test_image_modes(tmp_path, content):
    np.testing.assert_allclose(decode(File(tmp_path), content, 2), np.full((2, 2, 3), 128), atol=1)


def test_rotated_and_damaged_images(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    content = saved(Image.fromarray(np.uint8([[255, 0], [0, 0]])), exif=exif)
    assert decode(File(tmp_path), content, 2)[..., 0].tolist() == [[0, 0], [0, 255]]
    for bad in (b"text", saved(Image.effect_noise((64, 64), 50), "JPEG")[:-500]):
        with pytest.raises(InputError, match=r"x\.jpg"):
            decode(File(tmp_path / "x.jpg"), bad, 2)


def test_patches_are_square_blocks_in_reading_order():
    pixels = np.arange(48, dtype=np.uint8).reshape(1, 4, 4, 3)
    np.testing.assert_equal(to_patches(pixels, 2)[0, 1], pixels[0, :2, 2:].ravel())


def test_generated_scenes_change_their_priors_but_show_their_answers():
    splits, regions = generate_scenes(8000, noise=0.3, bias=0.8)
    favourites, colours = {}, np.array(["red", "green", "blue", "yellow", "purple"])
    for name, questions in splits.items():
        asked = [q for q in questions if q.text == "what colour is the cone?"]
        answer, count = collections.Counter(q.consensus for q in asked).most_common(1)[0]
        favourites[name] = answer
        assert count / len(asked) == pytest.approx(0.2 if name == "balanced" else 0.8, abs=0.1)
        scenes, _ = regions.gather(np.array([regions.index[q.image] for q in asked]), regions.most)
        cones = scenes[np.arange(len(asked)), scenes[..., SHAPES.index("cone")].argmax(1)]
        shown = colours[cones[:, len(SHAPES) :][:, : len(colours)].argmax(1)]
        assert np.mean(shown == [q.consensus for q in asked]) > 0.8
    assert favourites["train"] == favourites["val"] != favourites["test"]
