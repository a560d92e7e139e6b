"""Text data as people lay it out."""

import json

import pytest

from cvljax._io.errors import InputError
from cvljax.data import Selection, prepare
from cvljax.data.text import (
    PAIRS,
    SENTIMENT,
    TREEBANK,
    read_corpus,
    read_trees,
    tokenize,
)

WORD = "1\t{}\t_\t_\t_\t_\t0\troot\t_\t_\n\n"


def table(*names, header="text,label", end=""):
    rows = (f"{name} {y},{y}{end}\n" for name in names for y in ("good", "bad"))
    return f"{header}\n{''.join(rows)}"


def read(root, files, kind=SENTIMENT, trained_on=None, **selection):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")
    return read_corpus(root, kind, trained_on, selection=Selection(**selection))


def first_words(corpus):
    """Each split as the different words that its examples begin with."""
    return {
        name: " ".join(dict.fromkeys(x.sentences[0].words[0] for x in split))
        for name, split in corpus.splits.items()
    }


@pytest.mark.parametrize(
    "files",
    [
        {"train/data.csv": table("a", "b"), "test/data.csv": table("c")},
        {"TrainSet.csv": table("a", "b"), "TestSet.csv": table("c")},
        {"train-2.csv": table("b"), "train-1.csv": table("a"), "evaluation.csv": table("c")},
        {"all.csv": table("a", "b", header="text,label,split", end=",train") + "c,bad,test"},
        {"train.txt": "(3 (2 a) (3 film))\n(1 (2 b) (1 film))", "test.csv": table("c")},
        {
            "train.csv": table("a") + table("b"),
            "test.json": json.dumps([{"Sentence": "c", "sentiment": "bad"}]),
        },
    ],
)
def test_the_splits_are_found_and_every_file_is_used(tmp_path, files):
    corpus = read(tmp_path, files)
    assert first_words(corpus) == {"train": "a b", "test": "c"}
    assert not any(note.startswith("Not used") for note in corpus.finish())


@pytest.mark.parametrize(
    ("name", "text"),
    [("test.xlsx", "PK"), ("test.csv", "c,good\n"), ("test.jsonl", '{"post": "c", "y": 1}')],
)
def test_a_test_file_that_cannot_be_read_is_not_replaced(tmp_path, name, text):
    with pytest.raises(InputError, match=f"{name} seems to hold test data"):
        read(tmp_path, {"train.csv": table(*"abcd"), name: text}).complete(0.2)


@pytest.mark.parametrize("test", ["index,text\n0,e\n", "text,label\ne,-1\n"])
def test_glues_hidden_test_labels(tmp_path, test):
    corpus = read(tmp_path, {"train.csv": table(*"abc"), "dev.csv": table("d"), "test.csv": test})
    corpus.complete(0.2)
    assert first_words(corpus)["test"] == "d"
    assert "test: 2 examples from dev.csv." in corpus.finish()


def test_flags_name_columns_and_keep_rows(tmp_path):
    files = {"a.csv": table("a", header="tweet,label,lang", end=",en") + "b,good,fr"}
    with pytest.raises(InputError, match=r"a\.csv: .* tweet, label, lang.*--columns text=NAME"):
        read(tmp_path, files)
    corpus = read(tmp_path, files, columns=["text=tweet"], where=["lang=en"])
    assert first_words(corpus) == {"train": "a"}
    assert corpus.splits["train"][0].more == {"lang": "en"}


@pytest.mark.parametrize("prepared", [False, True])
def test_a_natural_file_is_one_more_split_whatever_its_name(tmp_path, prepared):
    read(root := tmp_path / "data", {"a.csv": table("a")})
    root = prepare("texts", root, tmp_path / "out") if prepared else root
    (natural := tmp_path / "train.csv").write_text(table("n"))
    assert first_words(read(root, {}, natural=natural)) == {"train": "a", "natural": "n"}
    assert first_words(read(root, {}, trained_on={}, natural=natural)) == {
        "test": "a",
        "natural": "n",
    }


def test_labels_are_kept_as_written(tmp_path):
    labels = ["1,000", "1", "1.0", "1,000,000", "Good", "Good", "GOOD", "caf\xe9", "cafe\u0301"]
    corpus = read(tmp_path, {"a.tsv": "text\tlabel\n" + "".join(f"a\t{y}\n" for y in labels)})
    found = corpus.spell({example.label for example in corpus.splits["train"]})
    assert found == ["1", "1,000", "1,000,000", "caf\xe9", "Good"]


def test_imdbs_folders(tmp_path):
    parts = {"train/pos": "a", "train/neg": "b", "train/unsup": "u", "test/pos": "c"}
    files = {f"aclImdb/{f}/{n}_7.txt": f"{x}<br />{n}" for f, x in parts.items() for n in range(9)}
    files |= {"aclImdb/train/urls_pos.txt": "http", "aclImdb/imdbEr.txt": "0.1"}
    corpus = read(tmp_path, files)
    assert first_words(corpus) == {"train": "b a", "test": "c"}
    assert [x.label for x in corpus.splits["train"]] == ["neg"] * 9 + ["pos"] * 9
    notes = "\n".join(corpus.finish())
    assert all(part in notes for part in ("9 files in aclImdb/train/unsup/", "urls_pos", "imdbEr"))
    # Folders of notes beside a table are no classes.
    notes = {f"{folder}/{n}.txt": "n" for folder in ("docs", "ideas") for n in "xy"}
    assert first_words(read(tmp_path / "other", {"a.csv": table("a"), **notes})) == {"train": "a"}


def test_multinlis_two_development_sets_are_one_split(tmp_path):
    pair = '{{"sentence1": "{}", "sentence2": "b", "gold_label": "neutral"}}'.format
    names = {"train": "a", "dev_matched": "m", "dev_mismatched": "x"}
    corpus = read(tmp_path, {f"multinli_1.0_{n}.jsonl": pair(x) for n, x in names.items()}, PAIRS)
    assert first_words(corpus) == {"train": "a", "val": "m x"}


def test_a_treebanks_clone(tmp_path):
    names = {"train-a-1": "a", "train-b-1": "b", "dev": "c", "test": "d"}
    files = {f"de_hdt-ud-{name}.conllu": WORD.format(x) for name, x in names.items()}
    files |= {"not-to-release/train.conllu": "old", "not-to-release/sources/1.conllu": "old"}
    corpus = read(tmp_path, {**files, "eval.log": "5 stars", "LICENSE.txt": "CC"}, TREEBANK)
    assert first_words(corpus) == {"train": "a b", "val": "c", "test": "d"}
    assert any("not-to-release" in note and "release." in note for note in corpus.finish())
    assert read_trees(tmp_path, [tokenize("d", "")]) == [(0,)]


def test_prepared_text_is_kept_as_written(tmp_path):
    read(tmp_path / "data", {"a.csv": "text,label\nIt isn't 很好.,Good\n"})
    folder = prepare("texts", tmp_path / "data", tmp_path / "out")
    corpus = read_corpus(folder, SENTIMENT)
    assert corpus.splits["train"][0].sentences[0].written == "It isn't 很好."
    assert corpus.spell(["good"]) == ["Good"]


@pytest.mark.parametrize("home", ["", "train/"])
def test_a_folder_of_texts_is_a_class_whatever_it_is_about(tmp_path, home):
    labels = ["bus", "car", "test_tube", "train"]
    corpus = read(tmp_path, {f"{home}{label}/1.txt": label for label in labels})
    assert [example.label for example in corpus.splits["train"]] == labels


def test_two_sets_of_text_folders_are_not_joined(tmp_path):
    files = {f"{home}/{y}/1.txt": y for home in ("fit", "unseen") for y in ("good", "bad")}
    with pytest.raises(InputError, match="could be different splits"):
        read(tmp_path, files)
