"""Each question gets its own image, from pictures or from region features."""

import base64
import json
import resource
import shutil

import numpy as np
import pytest
from PIL import Image

from cvljax.data import Selection, open_data, prepare
from cvljax.data.vqa import read_about_images
from cvljax.tasks import VQA
from cvljax.train import InputError

BOXES = np.float32([[0, 10, 100, 50], [50, 0, 200, 25]])
FRACTIONS = [[0, 0.2, 0.5, 1], [0.25, 0, 1, 0.5]]


def write_table(path, names, header="question,answer,image", more=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *(f"why,yes,{name}{more}" for name in names)]))


def write_picture(path, level=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), level).save(path)


def features_of(image):
    return np.arange(6, dtype=np.float32).reshape(2, 3) + image


def read(root, **flags):
    with open_data(root, Selection(**flags)) as reading:
        splits, found = read_about_images(reading)
    return [q for each in splits.values() for q in each], found, reading.finish({})


def pictures(root, **flags):
    questions, found, _ = read(root, **flags)
    return [found[question.image].path.relative_to(root).as_posix() for question in questions]


def assert_features(root, images):
    questions, regions, notes = read(root)
    for question, image in zip(questions, images, strict=True):
        rows = regions.rows(regions.index[question.image])
        np.testing.assert_equal(regions.features[rows], features_of(image))
        np.testing.assert_allclose(regions.boxes[rows], FRACTIONS)
    return notes


def test_one_name_in_two_folders(tmp_path):
    write_table(tmp_path / "q.csv", names := ["kitchen/1.jpg", "office/1.jpg"])
    write_picture(tmp_path / names[0])
    with pytest.raises(InputError, match=r"lacks 1 of the 2 images.*office/1\.jpg"):
        read(tmp_path)
    write_picture(tmp_path / names[1], 255)
    write_picture(tmp_path / "spare.png")
    assert pictures(tmp_path) == names
    assert read(tmp_path)[2] == ["Not used: spare.png, since no question is about it."]


def test_a_name_starts_from_its_tables_folder(tmp_path):
    for level, split in enumerate(("train", "test")):
        write_table(tmp_path / split / "metadata.csv", ["1.png"], "question,answer,file_name")
        write_picture(tmp_path / split / "1.png", level)
    assert pictures(tmp_path) == ["train/1.png", "test/1.png"]


def test_of_two_image_columns_the_one_that_finds_them(tmp_path):
    write_table(tmp_path / "q.csv", [7], "question,answer,image_id,img_name", ",a/scan.png")
    write_picture(tmp_path / "a/scan.png")
    assert pictures(tmp_path) == ["a/scan.png"]
    write_picture(tmp_path / "7.png")
    assert pictures(tmp_path) == ["7.png"]
    assert pictures(tmp_path, columns=["image=img_name"]) == ["a/scan.png"]


def test_lxmerts_tsv_wins_over_pictures(tmp_path):
    def line(image):
        arrays = [np.int64([1, 2]), np.float32([1, 1])] * 2 + [BOXES, features_of(image)]
        *labels, boxes, features = (base64.b64encode(x).decode() for x in arrays)
        return "\t".join([f"COCO_val2014_{image:012}", "50", "200", *labels, "2", boxes, features])

    write_table(tmp_path / "train.csv", [2, 1])
    (tmp_path / "val2014_obj36.tsv").write_text(f"{line(1)}\n{line(2)}\n")
    write_picture(tmp_path / "1.png")
    notes = assert_features(tmp_path, [2, 1])
    assert notes == ["Not used: 1.png, since region features are read instead."]


@pytest.mark.parametrize("layout", ["rows", "columns", "no sizes", "zip"])
def test_one_npz_for_each_image(tmp_path, layout):
    write_table((root := tmp_path / "data") / "q.csv", ["b/1.jpg", "a/1.jpg"])
    for image, name in enumerate("ab"):
        x = features_of(image).T if layout == "columns" else features_of(image)
        sizes = {} if layout == "no sizes" else {"image_w": 200, "image_h": 50}
        (folder := root / "features" / name).mkdir(parents=True)
        np.savez_compressed(folder / "1.jpg.npz", x=x, bbox=BOXES, info={"a": 1}, **sizes)
    if layout == "zip":
        shutil.make_archive(root / "features", "zip", root / "features")
        shutil.rmtree(root / "features")
    assert assert_features(root, [1, 0]) == []


def test_more_npz_files_than_can_be_open(tmp_path):
    write_table(tmp_path / "q.csv", range(300))
    for image in range(300):
        np.savez(tmp_path / f"{image}.npz", x=features_of(image), bbox=BOXES)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert_features(tmp_path, range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": features_of(0)}, "must hold a matrix x, and bbox"),
        ({"x": np.ones((3, 3)), "bbox": BOXES}, "there are 2 boxes"),
        ({"x": np.full((2, 3), np.nan), "bbox": BOXES}, "holds NaN"),
        ({"x": features_of(0), "bbox": BOXES, "image_w": 0, "image_h": 1}, "one positive number"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, arrays, message):
    write_table(tmp_path / "q.csv", [1])
    np.savez(tmp_path / "1.npz", **arrays)
    with pytest.raises(InputError, match=rf"1\.npz.*{message}"):
        read(tmp_path)


def test_a_prepared_table_keeps_its_paths_and_further_columns(tmp_path):
    records = [
        {"image": f"case{i}/source.png", "question": "why", "answer": "yes", "odd": i % 2}
        for i in range(12)
    ]
    for level, record in enumerate(records):
        write_picture(tmp_path / "data" / record["image"], level)
    (tmp_path / "data" / "q.json").write_text(json.dumps(records))
    folder = prepare("vqa", tmp_path / "data", tmp_path / "out", where=["odd=1"])
    direct = VQA(encoder="scratch", where=("odd=1",)).load(tmp_path / "data", None)
    stored = VQA(encoder="scratch").load(folder, None)
    assert stored.fingerprint == direct.fingerprint
    assert stored.splits["train"].questions == direct.splits["train"].questions
    assert len(stored.splits["train"]) == 4


def test_hindi_questions_stay_apart_and_unknowns_are_reported(tmp_path):
    rows = ["कितने लड़के हैं,2,a", "कितनी लड़की हैं,2.0,b"]
    for split, own in {"train": rows * 2, "val": rows, "test": [rows[0], "कौन,3,c"]}.items():
        (tmp_path / f"{split}.csv").write_text("\n".join(["question,answer,image", *own]))
    data = VQA(blind=True).load(tmp_path, None)
    first, second = data.splits["val"].columns["tokens"].tolist()
    assert len({*first, *second}) == 5
    assert data.info["answers"] == ["2"]
    assert "0.0% of val, 25.0% of test" in data.notes[-2]
    assert "0.0% of val, 50.0% of test" in data.notes[-1]


def test_a_missing_test_image_is_not_taken_from_the_training_folder(tmp_path):
    for split in ("train", "test"):
        write_table(tmp_path / split / "metadata.csv", ["0.png"])
    write_picture(tmp_path / "train/0.png")
    with pytest.raises(InputError, match=r"The first is test/0\.png"):
        read(tmp_path)


def test_one_table_about_a_test_folder_gets_a_warning(tmp_path):
    write_table(
        tmp_path / "metadata.csv",
        names := [f"{x}/{i}.png" for x in ("train", "test") for i in range(2)],
    )
    for name in names:
        write_picture(tmp_path / name)
    notes = VQA(encoder="scratch", image_size=32).load(tmp_path, None).notes
    assert any(note.startswith("Warning: images in test folders are trained on") for note in notes)
