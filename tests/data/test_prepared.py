"""TFDS data sets: ours against the files that they came from, and other people's."""

import io
import json
import shutil
import struct
import sys

import numpy as np
import pytest
from PIL import Image

from cvljax import tasks
from cvljax.cli import main
from cvljax.data import prepare
from cvljax.data._tfds.prepared import library
from cvljax.train import InputError
from cvljax.train._batches import load
from tests.samples import NOUNS, SAMPLES, TEXTS, noise


@pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if sample.kind])
def test_a_prepared_set_gives_the_run_that_its_files_give(name, tmp_path):
    sample = SAMPLES[name]
    expected = sample.read(raw := sample.make(tmp_path / "raw"))
    prepare(sample.kind, raw, tmp_path / "out")
    shutil.rmtree(raw)
    assert sample.read(tmp_path / "out") == expected
    assert "tensorflow" not in sys.modules


@pytest.fixture
def prepared(tmp_path):
    return prepare("texts", SAMPLES["texts"].make(tmp_path / "raw"), tmp_path / "out")


def test_tfds_itself_reads_what_the_command_writes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    SAMPLES["cifar"].make(tmp_path / "data" / "cifar10")
    assert main(["prepare", "cifar10"]) == 0
    builder = library().builder_from_directory(capsys.readouterr().out.strip())
    record = builder.as_data_source(split="test")[3]
    assert builder.info.features["label"].int2str(record["label"]) == "g"
    np.testing.assert_equal(record["image"].transpose(2, 0, 1).ravel(), noise(1, 10, 3073)[3, 1:])
    assert main(["prepare", "cifar10"]) == 2
    assert "exists" in capsys.readouterr().err


def foreign(folder, features, splits, file_format="array_record"):
    """A data set as TFDS's own builders write it."""
    tfds = library()

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "theirs", tfds.core.Version("3.0.2")

        def _info(self):
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {name: self._generate_examples(name) for name in splits}

        def _generate_examples(self, split):
            yield from enumerate(splits[split])

    builder = Builder(data_dir=folder, file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return folder


def reviews(folder, file_format="array_record"):
    kinds = library().features
    rows = [{"sentence": text, "label": label, "idx": 0} for text, label in TEXTS]
    splits = {"train": rows[::2], "validation": rows[1::2], "test": [{**rows[0], "label": -1}]}
    features = {"sentence": kinds.Text(), "label": kinds.ClassLabel(names=["bad", "good"])}
    return foreign(folder, {**features, "idx": np.int32}, splits, file_format)


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_other_peoples_texts_with_an_unlabelled_test_split(tmp_path, file_format):
    data = load(tasks.Sentiment(), reviews(tmp_path, file_format))
    assert data.info["labels"] == ["bad", "good"]
    assert sum(map(len, data.splits.values())) == len(TEXTS)
    assert any("1 records have no label" in note for note in data.notes)


@pytest.mark.parametrize("tfrecord", [False, True])
def test_a_split_in_two_parts_as_in_multi_nli(tmp_path, tfrecord):
    rows = [{"text": text, "label": label} for text, label in TEXTS]
    splits = {"validation_matched": rows[:3], "validation_mismatched": rows[3:5], "extra": rows[:1]}
    features = {"text": library().features.Text(), "label": library().features.Text()}
    foreign(tmp_path, features, {"train": rows, **splits})
    data = load(tasks.Sentiment(), as_tfrecord(tmp_path) if tfrecord else tmp_path)
    assert len(data.splits["test"]) == 5
    assert data.notes[2].endswith("split validation_matched+validation_mismatched.")
    assert any(note.startswith("Not used: the split extra") for note in data.notes)


def masked_crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def as_tfrecord(folder):
    """TFDS needs TensorFlow to write its default format, so this follows the specification."""
    from array_record.python.array_record_module import ArrayRecordReader

    for path in list(folder.rglob("*.array_record-*")):
        with path.with_name(path.name.replace("array_record", "tfrecord")).open("wb") as file:
            for record in ArrayRecordReader(str(path)).read_all():
                size = struct.pack("<Q", len(record))
                file.write(size + masked_crc32c(size) + record + masked_crc32c(record))
        path.unlink()
    info = next(folder.rglob("dataset_info.json"))
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    return folder


def test_tfrecord_files_are_read_and_checked(tmp_path):
    expected = load(tasks.Sentiment(), reviews(tmp_path)).fingerprint
    assert load(tasks.Sentiment(), as_tfrecord(tmp_path)).fingerprint == expected
    path = next(tmp_path.rglob("*train.tfrecord*"))
    whole = path.read_bytes()
    for content in (whole[:-3], whole.replace(b"good", b"goad", 1)):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"train.tfrecord.* damaged in record"):
            load(tasks.Sentiment(), tmp_path)


def test_other_peoples_questions_and_images(tmp_path):
    def png(seed):
        Image.fromarray(noise(seed, 9, 7, 3)).save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()

    kinds = library().features
    rows = [{"image": png(i), "question": "What?", "answer": NOUNS[i % 2]} for i in range(30)]
    features = {"image": kinds.Image(), "question": kinds.Text(), "answer": kinds.Text()}
    foreign(tmp_path, features, {"train": rows})
    data = load(tasks.VQA(encoder="scratch", image_size=32), tmp_path)
    assert sorted(data.info["answers"]) == ["cat", "dog"]
    assert len(data.splits["train"].regions.index) == 30
    with pytest.raises(InputError, match=r"needs one feature named label.*question \(text\)"):
        load(tasks.ImageClassification(), tmp_path)


def test_a_set_larger_than_tfdss_buffer_and_than_one_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(library().core.shuffle, "MAX_MEM_BUFFER_SIZE", 10)
    monkeypatch.setattr("cvljax.data._prepare._SHARD", 7)
    raw = SAMPLES["texts"].make(tmp_path / "raw")
    folder = prepare("texts", raw, tmp_path / "out")
    assert SAMPLES["texts"].read(folder) == SAMPLES["texts"].read(raw)


def test_a_set_that_was_prepared_again_is_not_taken_for_test_data(prepared, tmp_path):
    info = load(tasks.Sentiment(), prepared).info
    with (tmp_path / "raw" / "reviews.csv").open("a") as file:
        file.write("a good cow,good\n")
    again = prepare("texts", tmp_path / "raw", tmp_path / "again")
    assert len(load(tasks.Sentiment(), again, info).splits["test"]) < 10


def test_a_set_beside_other_files_is_ambiguous(prepared, tmp_path):
    with pytest.raises(InputError, match=r"both a TFDS data set.*reviews.csv"):
        load(tasks.Sentiment(), tmp_path)


def test_a_newer_format_is_refused(prepared):
    (prepared / "metadata.json").write_text(json.dumps({"cvljax_format": 2}))
    with pytest.raises(InputError, match=r"format 2.*Upgrade cvljax"):
        load(tasks.Sentiment(), prepared)


def test_a_data_set_cannot_name_a_module_to_import(prepared, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    path = prepared / "features.json"
    path.write_text(path.read_text().replace("tensorflow_datasets.core.features.text_", "planted."))
    with pytest.raises(InputError, match="foreign class planted"):
        load(tasks.Sentiment(), prepared)


def test_missing_and_cut_shards_are_named(prepared):
    shard = next(prepared.glob("*.array_record-*"))
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(InputError, match="split train"):
        load(tasks.Sentiment(), prepared)
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        load(tasks.Sentiment(), prepared)


def test_a_failed_preparation_leaves_no_data_set(tmp_path):
    raw = SAMPLES["class_folders"].make(tmp_path / "raw")
    (raw / "dog" / "6.png").write_bytes(b"no image")
    with pytest.raises(InputError, match=r"^\S*6.png is not an image"):
        prepare("images", raw, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out" / "images").iterdir()] == [".lock"]
