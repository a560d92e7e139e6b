"""Small data sets in the official formats, written afresh for each test."""

import base64
import json
import struct
import zipfile

import numpy as np
from PIL import Image

COLOURS = ("red", "blue")


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, count=12):
    folder.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 256, (count, 4, 4), np.uint8)
    labels = (np.arange(count) % 10).astype(np.uint8)
    for prefix in ("train", "t10k"):
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(idx(pixels))
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(labels))
    return pixels, labels


def vqa_records(images):
    """Two questions per image, on a colour that the image's number gives."""
    questions, annotations = [], []
    for image in images:
        for number, (text, answer, kind) in enumerate(
            [("What color is it?", COLOURS[image % 2], "other"), ("Is it there?", "yes", "yes/no")]
        ):
            ids = {"question_id": 10 * image + number, "image_id": image}
            answers = [{"answer": answer, "answer_id": i} for i in range(10)]
            questions.append({**ids, "question": text})
            annotations.append(
                {**ids, "answer_type": kind, "multiple_choice_answer": answer, "answers": answers}
            )
    return {"questions": questions, "annotations": annotations}


def write_vqa_cp(folder):
    for split, images in {"train": range(30), "test": range(30, 40)}.items():
        for kind, records in vqa_records(images).items():
            (folder / f"vqacp_v2_{split}_{kind}.json").write_text(json.dumps(records))


def features_of(image):
    """Two or three regions of width 5."""
    rows = np.random.default_rng(image).normal(0, 0.1, (2 + image % 3 // 2, 5))
    return (rows + np.eye(5)[image % 2]).astype(np.float32)


def tsv_line(image, features=None):
    features = features_of(image) if features is None else features
    boxes = np.tile(np.float32([0, 12, 32, 48]), (len(features), 1))
    blobs = [base64.b64encode(array.tobytes()).decode() for array in (boxes, features)]
    return "\t".join([str(image), "64", "48", str(len(features)), *blobs]) + "\n"


def write_tsv(path, images=range(40)):
    path.write_text("".join(map(tsv_line, images)))


def write_images(path, images=range(40)):
    with zipfile.ZipFile(path, "w") as archive:
        for image in images:
            with archive.open(f"train2014/COCO_train2014_{image:012d}.jpg", "w") as file:
                Image.new("RGB", (40, 30), COLOURS[image % 2]).save(file, "JPEG")


def count_of(image):
    """Mostly 2, and nothing in the picture shows it."""
    return int(np.random.default_rng(image).choice([1, 2, 3], p=[0.2, 0.6, 0.2]))


def write_photographs(folder, images):
    """Pictures and a spreadsheet's table, which asks for each one's colour and for a count."""
    (folder / "photos").mkdir(parents=True)
    rows = ["Image,Question,Answer,Site"]
    for image in images:
        Image.new("RGB", (40, 30), COLOURS[image % 2]).save(folder / "photos" / f"{image}.png")
        site = "south" if image % 3 else "north"
        rows.append(f"{image}.png,What colour is it?,{COLOURS[image % 2]},{site}")
        rows.append(f"{image}.png,How many are there?,{count_of(image)},{site}")
    (folder / "questions.csv").write_text("\n".join(rows))
    return folder
