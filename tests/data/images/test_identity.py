"""An image is known by its path."""

import unicodedata
import zipfile

import pytest

from cvljax.data._files import File, find_files
from cvljax.data.images import FileIndex, ImageIndex
from cvljax.train import InputError


def write(root, *paths):
    """Each file holds its own path, which matching never decodes."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path, "utf-8")


def match(root, *names, notes=None):
    """Each name's key, and the content of its file."""
    with find_files(root) as files:
        keys, found = FileIndex(files, root).match(names, notes)
        return [(keys[n], found[keys[n]].text() if keys[n] in found else None) for n in names]


@pytest.mark.parametrize(
    "name",
    [
        "rooms/küche/1.jpg",
        "rooms\\küche\\1.jpg",
        "./rooms//küche/1.jpg ",
        "../küche/1.jpg",
        "KÜCHE/1.JPG",
        unicodedata.normalize("NFD", "küche/1.jpg"),
        "küche/1",
        "küche/001.png",
        "C:\\Users\\me\\rooms\\küche\\1.jpg",
        "/home/me/other/küche/1.jpg",
        "https://example.org/küche/1.jpg",
    ],
)
def test_spellings_of_one_path(tmp_path, name):
    write(tmp_path, "rooms/küche/1.jpg", "rooms/office/1.jpg")
    assert match(tmp_path, name, "office/1.jpg") == [
        ("küche/1", "rooms/küche/1.jpg"),
        ("office/1", "rooms/office/1.jpg"),
    ]


@pytest.mark.parametrize("missing", ["office/1.jpg", "office/2.jpg", "kitchen/1.png", "3"])
@pytest.mark.parametrize("inside", ["", "kitchen"])
def test_a_missing_image_is_never_another(tmp_path, missing, inside):
    write(tmp_path, "kitchen/1.jpg", "kitchen/2.jpg")
    found = match(tmp_path / inside, "kitchen/1.jpg", missing, notes=[])
    assert [content for _, content in found] == ["kitchen/1.jpg", None]
    assert found[0][0] != found[1][0]


def test_a_folder_further_up_tells_images_apart(tmp_path):
    write(tmp_path, "case1/scan/a.png", "case2/scan/a.png", "case9/scan/a.png")
    assert match(tmp_path, *(f"case{i}/scan/a.png" for i in (1, 2, 3)), notes=[]) == [
        ("case1/scan/a", "case1/scan/a.png"),
        ("case2/scan/a", "case2/scan/a.png"),
        ("case3/scan/a", None),
    ]


def test_keys_are_the_same_without_the_files_and_are_names_themselves(tmp_path):
    names = [f"case{i}/source.jpg" for i in range(20)]
    write(tmp_path, *(f"imgs/{name}" for name in names))
    expected = [(name.removesuffix(".jpg"), f"imgs/{name}") for name in names]
    keys = [key for key, _ in expected]
    assert match(tmp_path, *names) == match(tmp_path, *keys) == expected
    blind = ImageIndex({}).match([*names, "imgs/case3/source.jpg"]).keys
    assert [blind[name] for name in names] == keys
    assert blind["imgs/case3/source.jpg"] == "case3/source"


def test_a_unique_stem_is_the_key_that_stored_runs_have(tmp_path):
    write(tmp_path, "val2014/COCO_val2014_000000000042.jpg", "x/Image7.JPG", "x/a.jfif")
    found = match(tmp_path, "42", "val2014/COCO_val2014_000000000042.jpg", "x/image7.png", "a")
    assert [key for key, _ in found] == ["42", "42", "image7", "a"]
    assert all(content for _, content in found)


@pytest.mark.parametrize("other", ["b/1.jpg", "b/1.png", "a/1.png"])
def test_an_ambiguous_name_is_refused(tmp_path, other):
    write(tmp_path, "a/1.jpg", other)
    with pytest.raises(InputError, match=rf"(?s)could be the image 1\..*a/1.jpg.*{other}"):
        match(tmp_path, "1")


def test_an_exact_spelling_decides(tmp_path):
    names = ["1.jpg", "thumbs/1.jpg", "x/2.jpg", "x/2.png", "x/3.jpg", "x/03.jpg"]
    write(tmp_path, *names)
    keys, contents = zip(*match(tmp_path, *names), strict=True)
    assert list(contents) == names
    assert len(set(keys)) == len(names)
    assert [content for _, content in match(tmp_path, *keys)] == names


def test_two_paths_cannot_share_a_file(tmp_path):
    write(tmp_path, "1.jpg")
    with pytest.raises(InputError, match=r"office/1.jpg and kitchen/1.jpg are different images"):
        match(tmp_path, "kitchen/1.jpg", "office/1.jpg", notes=[])


def test_a_renamed_folder_is_noted_for_a_data_set_and_not_guessed_for_one_name(tmp_path):
    write(tmp_path, "photos/1.jpg")
    assert match(tmp_path, "images/1.jpg", notes=(notes := [])) == [("1", "photos/1.jpg")]
    assert "images/1.jpg is photos/1.jpg" in notes[0]
    assert match(tmp_path, "images/1.jpg") == [("1", None)]


def test_a_zip_is_a_folder_and_its_unpacked_form_wins(tmp_path):
    write(tmp_path, "kitchen/1.jpg")
    for name in ("kitchen", "office"):
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            archive.writestr("1.jpg", f"zipped {name}")
    found = match(tmp_path, "kitchen/1.jpg", "office/1.jpg")
    assert [content for _, content in found] == ["kitchen/1.jpg", "zipped office"]
    with pytest.raises(InputError, match="Different files"):
        match(tmp_path, "1.jpg")


def test_a_path_from_the_tables_own_folder(tmp_path):
    write(tmp_path, "train/1.jpg", "test/1.jpg")
    with find_files(tmp_path) as files:
        index, table = FileIndex(files, tmp_path), File(tmp_path / "test" / "metadata.csv")
    assert [index.beside(name, table) for name in ("1.jpg", "2.jpg")] == ["test/1.jpg", "2.jpg"]
