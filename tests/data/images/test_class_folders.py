"""Every folder of pictures is a class of the right split, or is named."""

import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

from cvljax.tasks import ImageClassification
from cvljax.train import InputError


def write(root, count, *folders, suffix="png"):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(folder.encode()))
        for number in range(count):
            picture = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
            picture.save(root / folder / f"{number}.{suffix}", "PNG")


def write_splits(root, **counts):
    for split, count in counts.items():
        write(root, count // 2, f"{split}/cat", f"{split}/dog")


def load(root, **settings):
    data = ImageClassification(image_size=16, **settings).load(root, None)
    return [len(split) for split in data.splits.values()], "\n".join(data.notes), data


@pytest.mark.parametrize(
    "names",
    [
        ("training", "validation", "evaluation"),
        ("training", "validation", "eval"),
        ("Train", "eval", "TestSet"),
        ("seg_train/seg_train", "valid", "seg_test/seg_test"),
        ("train2017", "dev", "holdout"),
    ],
)
def test_the_usual_names_of_splits(tmp_path, names):
    write_splits(tmp_path, **dict(zip(names, (20, 6, 10), strict=True)))
    sizes, notes, _ = load(tmp_path)
    assert sizes == [20, 6, 10]
    assert f"test: 10 images from 10 files in {names[2]}" in notes
    assert "There are 2 classes: cat, dog." in notes


def test_a_class_in_another_format_is_read(tmp_path):
    write(tmp_path, 20, "cat", suffix="jpg")
    write(tmp_path, 20, "train", suffix="jfif")
    sizes, _, data = load(tmp_path)
    assert (sum(sizes), data.info["labels"]) == (40, ["cat", "train"])


def test_whatever_is_left_out_is_named(tmp_path):
    write_splits(tmp_path, train=20, val=6, final=8)
    write(tmp_path, 3, "test", ".")
    write(tmp_path, 2, "train/owl", suffix="heic")
    (tmp_path / "train/emu").mkdir()
    sizes, notes, _ = load(tmp_path)
    assert sizes == [18, 2, 6]
    assert "8 files in final/cat/ and final/dog/" in notes
    assert "and test/ (such as 0.png), each since it is in no class's folder" in notes
    assert "train/owl/1.heic, each since its format cannot be decoded" in notes
    assert f"No class is made of {tmp_path / 'train/emu'}, {tmp_path / 'train/owl'}" in notes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["lernen/cat", "lernen/dog", "prüfen/cat"], "lernen/cat and prüfen/cat could be diff"),
        (["cat/train", "cat/test", "dog/train"], "images in test and train, but in no class"),
        (["train", "val/cat", "val/dog"], "in a split's folder, but in no class's"),
        (["train/cat", "train/dog", "test/owl"], "'owl', which the training split lacks"),
        (["fold1/train/a", "fold1/train/b", "fold2/train/a"], "versions of the train split"),
        (["blood_test/a", "blood_test/b"], r"test images \(.*blood_test.*put train first"),
        (["."], "is in no folder"),
    ],
)
def test_a_doubtful_layout_is_refused(tmp_path, folders, message):
    write(tmp_path, 3, *folders)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_list_of_test_images_is_not_passed_over(tmp_path):
    write(tmp_path, 5, "images/cat", "images/dog")
    (tmp_path / "test.txt").write_text("cat/1\n")
    with pytest.raises(InputError, match=r"test\.txt seems to hold test data"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train_test_split.txt", "1 0\n2 1\n"),
        ("lists/test_list.mat", "MATLAB 5.0"),
        ("data_splits.mat", "MATLAB 5.0"),
        ("metadata.csv", "file,fold\r\ncat/1.png,train\r\ncat/2.png,Test\r\n"),
        ("metadata.jsonl", '{"file": "cat/2.png", "split": "validation"}'),
    ],
)
def test_images_that_another_file_holds_out_are_not_trained_on(tmp_path, name, content):
    write(tmp_path, 10, "images/cat", "images/dog")
    (tmp_path / "sources.csv").write_text("file,caption\ncat/1.png,a test of the flash\n")
    assert sum(load(tmp_path)[0]) == 20
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name} seems to say which files are held out"):
        load(tmp_path)
    (tmp_path / "images").rename(tmp_path / "train")
    assert sum(load(tmp_path)[0]) == 20


def test_numbered_parts_and_zips_beside_their_folders_are_one_set(tmp_path):
    write_splits(tmp_path, batch1=10, batch2=10)
    expected = load(tmp_path)[2].fingerprint
    shutil.make_archive(tmp_path / "batch1", "zip", tmp_path, "batch1")
    shutil.make_archive(tmp_path / "batch2/cat", "zip", tmp_path / "batch2/cat")
    sizes, notes, data = load(tmp_path)
    assert (sum(sizes), data.info["labels"], data.fingerprint) == (20, ["cat", "dog"], expected)
    assert "15 files in" in notes


def test_a_natural_folder_changes_no_other_split(tmp_path):
    write_splits(tmp_path, train=20)
    before = load(tmp_path)[2]
    write(tmp_path, 3, "train_wild/dog")
    sizes, notes, data = load(tmp_path, natural=tmp_path / "train_wild")
    assert (sizes, data.info) == ([16, 2, 2, 3], before.info)
    assert data.splits["natural"][np.arange(3)]["label"].tolist() == [1, 1, 1]
    assert "natural: 3 images from train_wild/dog/0.png" in notes


def test_a_class_is_one_however_its_accent_is_composed(tmp_path):
    write(tmp_path, 3, "train/caf\xe9", "train/tea", "test/cafe\u0301")
    assert load(tmp_path)[2].info["labels"] == ["caf\xe9", "tea"]


def test_a_run_that_was_trained_on_the_test_images_is_told_so(tmp_path):
    write_splits(tmp_path, **{"train/a": 20, "train/b": 10, "val": 4, "test": 4})
    info = load(tmp_path)[2].info
    (tmp_path / "train/b").rename(tmp_path / "test/b")
    notes = ImageClassification(image_size=16).load(tmp_path, info).notes
    assert "Warning: the run was trained on 10 test images." in notes


@pytest.mark.parametrize(("home", "unlabelled"), [(".", "test1"), ("train", "test/test")])
def test_unlabelled_test_images_are_no_class(tmp_path, home, unlabelled):
    write(tmp_path, 5, f"{home}/bus", f"{home}/test_tube", f"{home}/train", unlabelled)
    _, notes, data = load(tmp_path)
    assert data.info["labels"] == ["bus", "test_tube", "train"]
    assert f"Not used: 5 files in {unlabelled}/" in notes
