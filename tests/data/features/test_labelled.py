import dataclasses
import gzip
import pickle

import h5py
import numpy as np
import pytest
from PIL import Image

from cvljax.data.features._games import draw_games, hold_out
from cvljax.data.features._labelled import Labelled
from cvljax.tasks import SignalGame
from cvljax.train import InputError
from tests.helpers import close, normal

TASK = SignalGame(game_size=3, games=50, val_games=50, test_games=50, centre=False, image_size=32)
NAMES = np.array(["ant", "bee", "cat", "dog"])
FEATURES = {"train": normal(0, 20, 5), "test": normal(1, 8, 5)}
LABELS = {"train": np.tile(NAMES, 5), "test": np.tile(NAMES, 2)}
STEM = "ours_images_single_sm0"


def write_npy(folder):
    folder.mkdir(exist_ok=True)
    for split in FEATURES:
        np.save(folder / f"X_{split}.npy", FEATURES[split])
        np.save(folder / f"y_{split}.npy", LABELS[split])
    return folder


def write_published(folder, dump=pickle.dumps):
    for split in FEATURES:
        (folder / split).mkdir(parents=True)
        with h5py.File(folder / split / f"{STEM}.h5", "w") as file:
            file["dataset_1"] = FEATURES[split]
        (folder / split / f"{STEM}.objects").write_bytes(dump(LABELS[split]))


def python_2_pickle(labels):
    """As NumPy wrote an array of byte strings under Python 2."""
    raw = labels.astype("S3").tobytes()
    return (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K"
        + bytes([len(labels)])
        + b"\x85cnumpy\ndtype\nU\x02S3K\x00K\x01\x87R(K\x03U\x01|NNNK\x03K\x01K\x00tb\x89U"
        + bytes([len(raw)])
        + raw
        + b"tb."
    )


def write_text_labels(folder):
    for split in FEATURES:
        (folder / split.title()).mkdir(parents=True)
        np.save(folder / split.title() / "features.npy", np.asfortranarray(FEATURES[split], ">f8"))
        text = "\ufeffConcept\r\n" + "\r\n\r\n".join(np.char.upper(LABELS[split]))
        (folder / split.title() / "Labels.csv.gz").write_bytes(gzip.compress(text.encode()))


def write_tables(folder):
    """As pandas writes them, beside an array that is not the labels."""
    folder.mkdir()
    for split in FEATURES:
        np.save(folder / f"{split}Features.npy", FEATURES[split])
        np.save(folder / f"{split}set_fold.npy", np.arange(len(LABELS[split])) % 5)
        rows = "".join(f"{row};{label};\n" for row, label in enumerate(LABELS[split]))
        (folder / f"{split}_labels.csv").write_text(f";label;\n{rows}")


def write_split_column(folder):
    folder.mkdir()
    np.save(folder / "features.npy", np.concatenate([FEATURES["test"], FEATURES["train"]]))
    rows = [f"{label},{s}ing" for s in ("test", "train") for label in LABELS[s]]
    rows = [f"{row},{int(number > 0)}" for number, row in enumerate(rows)]
    (folder / "labels.csv").write_text("\n".join(["Animal class,split,good", *rows]))


def write_accents(folder):
    names = np.array(["ant", "b\xe9e", "cat", "dog", "ant", "be\u0301e", "cat", "dog"])
    np.save(write_npy(folder) / "y_test.npy", names)


def write_parts(folder):
    for name in (write_npy(folder) / "X_train.npy", folder / "y_train.npy"):
        for number, part in enumerate(np.split(np.load(name), 10), 1):
            np.save(folder / f"{name.stem}_{number}.npy", part)
        name.unlink()


def write_npz(folder):
    folder.mkdir()
    arrays = {f"x_{s}": x for s, x in FEATURES.items()}
    np.savez(folder / "all.npz", **arrays, **{f"y_{s}": y[:, None] for s, y in LABELS.items()})


@pytest.mark.parametrize(
    "write",
    [
        write_text_labels,
        write_tables,
        write_npz,
        write_parts,
        write_accents,
        write_split_column,
        lambda folder: write_published(folder, python_2_pickle),
        *(
            lambda folder, p=p: write_published(folder, lambda x: pickle.dumps(x, p))
            for p in range(pickle.HIGHEST_PROTOCOL + 1)
        ),
    ],
)
def test_every_form_of_the_same_features_gives_the_same_games(tmp_path, write):
    write(tmp_path / "other")
    plain, other = (
        TASK.load(write_npy(tmp_path / "plain"), None),
        TASK.load(tmp_path / "other", None),
    )
    assert plain.fingerprint == other.fingerprint
    rows = np.arange(50)
    close(other.splits["test"][rows], plain.splits["test"][rows])
    unit = FEATURES["test"] / np.linalg.norm(FEATURES["test"], axis=1, keepdims=True)
    close(other.splits["test"].features, unit)


@pytest.mark.filterwarnings("ignore:numpy.core")
def test_the_python_2_sample_is_a_real_pickle():
    found = pickle.loads(python_2_pickle(NAMES), encoding="bytes")
    assert found.astype(str).tolist() == NAMES.tolist()


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    write_published(tmp_path / "a", lambda x: pickle.dumps(Trap()))
    with pytest.raises(InputError, match="not a pickled NumPy array"):
        TASK.load(tmp_path / "a", None)
    np.save(write_npy(tmp_path / "b") / "y_test.npy", np.array([Trap()] * 8))
    with pytest.raises(InputError, match=r"y_test\.npy holds Python objects"):
        TASK.load(tmp_path / "b", None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("y_test.npy", NAMES, "8 rows, but .* 4 labels"),
        ("y_test.npy", np.tile(NAMES[:2], 4), "test images have 2 concepts, too few"),
        ("X_test.npy", normal(0, 8, 6), "6 features, not 5"),
        ("X_test.npy", np.where(np.arange(8)[:, None] == 2, np.nan, normal(0, 8, 5)), "row 3"),
        ("X_test.npy", normal(0, 8, 5, 2), r"shape \(images, width\)"),
        ("more_test.npy", normal(2, 8, 5), "Different files could be the test features"),
        ("X_val.npy", normal(2, 8, 5), "X_val.npy has no labels"),
        ("y_test.npy", np.eye(8), "one-hot"),
        ("y_train.npy", np.arange(20), "a label of its own"),
        ("X_test.npy", b"\x93NUMPY\x01", "cut short"),
    ],
)
def test_bad_features_are_named(tmp_path, name, content, message):
    path = write_npy(tmp_path) / name
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(InputError, match=message):
        TASK.load(tmp_path, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,a\n1,b\n2,a\n", "line 1: there are several columns"),
        ("id,label\n0,a\n1,\n2,a\n", "line 3: label is empty"),
        ("animal\na\n\na\n", "line 1 may be a header"),
        ("0\n1\n0\n1\n", "4 labels. If its first line is a header"),
    ],
)
def test_labels_are_never_guessed(tmp_path, text, message):
    np.save(tmp_path / "features.npy", normal(0, 3, 2))
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        TASK.load(tmp_path, None)


def test_copies_of_training_images_are_counted(tmp_path):
    np.save(write_npy(tmp_path) / "X_test.npy", FEATURES["train"][:8])
    assert "test images are copies of training" in " ".join(TASK.load(tmp_path, None).notes)


def test_files_that_name_no_split_are_not_trained_on_beside_train(tmp_path):
    expected = TASK.load(write_npy(tmp_path), None).fingerprint
    np.save(tmp_path / "X_final.npy", FEATURES["test"])
    np.save(tmp_path / "y_final.npy", LABELS["test"])
    data = TASK.load(tmp_path, None)
    assert data.fingerprint == expected
    assert data.notes[-1].startswith("Not used: X_final.npy and y_final.npy")


def test_a_filter_and_a_natural_folder(tmp_path):
    write_split_column(tmp_path / "data")
    (tmp_path / "wild").mkdir()
    np.save(tmp_path / "wild/X_train.npy", FEATURES["test"][4:])
    (tmp_path / "wild/train_labels.csv").write_text("label,good\n" + ",1\n".join([*NAMES, ""]))
    task = dataclasses.replace(TASK, where="good=1", natural=tmp_path / "wild")
    splits = task.load(tmp_path / "data", None).splits
    unit = FEATURES["test"] / np.linalg.norm(FEATURES["test"], axis=1, keepdims=True)
    close(splits["test"].features, unit[1:])
    close(splits["natural"].features, unit[4:])


@pytest.mark.parametrize(
    ("main", "further"), [(write_npy, write_published), (write_published, write_npy)]
)
def test_natural_features_may_be_in_the_other_format(tmp_path, main, further):
    main(tmp_path / "data")
    further(wild := tmp_path / "wild")
    for path in [*wild.glob("train/*"), *wild.glob("*train.npy")]:
        path.unlink()
    splits = dataclasses.replace(TASK, natural=wild).load(tmp_path / "data", None).splits
    close(splits["natural"].features, splits["test"].features)


def test_cifar_and_class_folders_give_the_same_features(tmp_path, monkeypatch):
    def corners(weights, otherwise):
        return lambda pixels: np.float32(pixels[:, :1, :2].reshape(len(pixels), 1, 6))

    monkeypatch.setattr("cvljax.tasks.latent._signal_data.resnet_encoder", corners)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    labels = np.arange(12, dtype=np.uint8) % 4
    planes = pixels.transpose(0, 3, 1, 2).reshape(12, -1)
    (cifar := tmp_path / "cifar").mkdir()
    for split, rows in {"train": range(8), "test": range(8, 12)}.items():
        records = np.column_stack([labels * 0, labels, planes])[rows]
        (cifar / f"{split}.bin").write_bytes(records.tobytes())
        for row in rows:
            (folder := tmp_path / "folders" / split / str(labels[row])).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(pixels[row]).save(folder / f"{row:02}.png")
    expected = np.float32(pixels[8:, 0, :2].reshape(4, 6))
    for data in (cifar, tmp_path / "folders"):
        found = TASK.load(data, None).splits["test"].features
        close(found, expected / np.linalg.norm(expected, axis=1, keepdims=True))
    (cifar / "test.bin").write_bytes(records.tobytes()[:-1])
    with pytest.raises(InputError, match=r"test\.bin is cut short in record 4"):
        TASK.load(cifar, None)


def test_games_have_distinct_concepts_and_unseen_images():
    labels = np.repeat(np.arange(6), [1, 2, 5, 10, 30, 30])
    rest, held = hold_out(Labelled(np.arange(78.0)[:, None], labels), 0.1)
    assert np.bincount(held.labels).tolist() == [0, 1, 1, 1, 3, 3]
    assert sorted([*rest.features[:, 0], *held.features[:, 0]]) == list(range(78))
    games = draw_games(rest, 6000, 4, 0)
    concepts = rest.labels[games.images]
    assert all(len(set(game)) == 4 for game in concepts)
    assert len(np.unique(games.images)) == len(rest.labels)
    # No concept, and no place, hints at the target.
    for values, size in ((concepts[:, 0], 6), (concepts[:, 3], 6), (games.targets, 4)):
        close(np.bincount(values) / 6000, np.full(size, 1 / size), atol=0.02)
