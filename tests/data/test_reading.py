"""The one way in: names of splits, tables, and the account of what was left out."""

import json
import shutil

import pytest

from cvljax.data._hold_out import shared_by
from cvljax.data._reading import Selection, open_data
from cvljax.data._split_names import split_of
from cvljax.data._table import plain_label
from cvljax.data._table_splits import find_tables, read_tables
from cvljax.train import InputError

COLUMNS = {"text": ("sentence",), "label": ()}


def table(*texts, header="text,label", more=""):
    return "\n".join([header, *(f"{text},pos{more}" for text in texts)])


def records(*texts, **more):
    return [{"text": text, "label": "pos", **more} for text in texts]


def lines(values):
    return "\n".join(map(json.dumps, values))


def read_all(root, files, **flags):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    with open_data(root, Selection(**flags)) as reading:
        if not (tables := find_tables(reading, COLUMNS)):
            raise reading.nothing("a table")
        splits = read_tables(reading, tables, COLUMNS, drop_unlabelled=True)
    return splits, reading


def read(root, files, **flags):
    """Each split's texts, joined, and the notes."""
    splits, reading = read_all(root, files, **flags)
    notes = reading.finish({name: len(rows) for name, rows in splits.items()}, "texts")
    return {name: "".join(row.fields[0] for row in rows) for name, rows in splits.items()}, notes


NAMES = {
    "train": "TrainSet.csv train2014 X_train trainval36 train_val train-00000-of-00002 TRAINING",
    "val": "validate.json validation_matched dev.tsv val2014 SICK_trial.txt minival ValidSet yval",
    "test": "evaluation eval TestImages testset test-dev2015 devtest held_out HoldOut eng.testb",
    None: "latest contest.csv interval SemEval2017 restraint values.csv train_test_split device",
}


@pytest.mark.parametrize("split", NAMES)
def test_the_usual_spellings_of_a_split(split):
    assert [name for name in NAMES[split].split() if split_of(name) != split] == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train/data.csv test/data.csv", {"train": "a", "test": "b"}),
        ("TrainSet.csv TestSet.csv", {"train": "a", "test": "b"}),
        ("reviews.csv evaluation/reviews.csv", {"train": "a", "test": "b"}),
        ("train.csv eval.csv test.csv", {"train": "a", "val": "b", "test": "c"}),
        ("train.csv eval.csv dev.csv", {"train": "a", "val": "c", "test": "b"}),
        ("train_test/train.csv train_test/test.csv", {"train": "a", "test": "b"}),
        ("train-00001-of-00002.csv train-00000-of-00002.csv", {"train": "ba"}),
        ("train_10.csv train_9.csv", {"train": "ba"}),
        ("part-0.csv part-1.csv test.csv", {"train": "ab", "test": "c"}),
        ("train/pos/x.csv train/neg/x.csv", {"train": "ba"}),
        ("train.csv dev_matched.csv dev_mismatched.csv", {"train": "a", "val": "bc"}),
        ("course_evaluation.csv", {"train": "a"}),
        ("reviews.csv final_evaluation.csv", {"train": "a", "test": "b"}),
        ("evaluation.csv", {"test": "a"}),
        ("train.csv challenge.csv", {"train": "a"}),
        ("train.csv trainval.csv val.csv", {"train": "a", "val": "c"}),
        ("tweet_eval_train.csv tweet_eval_val.csv", {"train": "a", "val": "b"}),
        ("train_delays_train.csv train_delays_test.csv", {"train": "a", "test": "b"}),
    ],
)
def test_layouts_of_splits(tmp_path, names, expected):
    assert read(tmp_path, dict(zip(names.split(), map(table, "abc"), strict=False)))[0] == expected


@pytest.mark.parametrize(
    "names",
    [
        "train.csv train_small.csv",
        "train_v1.csv train_v2.csv",
        "fold1/train.csv fold2/train.csv",
        "reviews.csv challenge.csv",
        "reviews_2022.csv reviews_2023.csv",
        "train.csv train.tsv",
    ],
)
def test_rival_versions_are_not_joined(tmp_path, names):
    with pytest.raises(InputError, match="Different files could be the train split"):
        read(tmp_path, dict(zip(names.split(), map(table, "ab"), strict=True)))


def test_parts_that_overlap_or_are_missing(tmp_path):
    with pytest.raises(InputError, match="Different files"):
        read(tmp_path / "a", {"train_big.csv": table(*"abc"), "train_tiny.csv": table("a")})
    with pytest.raises(InputError, match="one of 2 parts, but there are 1"):
        read(tmp_path / "b", {"train-00000-of-00002.csv": table("a")})
    with pytest.raises(InputError, match=r"test_2\.csv seems to hold test data"):
        read(tmp_path / "c", {"test_1.csv": table("a"), "test_2.csv": "b,pos"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(records(*"ab"), indent=1)),
        ("a.json", json.dumps({"version": 1, "data": records(*"ab")})),
        ("a.json", lines(records(*"ab"))),
        ("a.txt", lines(records(*"ab"))),
        ("a.jsonl", lines({"page": "x" * 5000, **each} for each in records(*"ab"))),
        ("a.txt", "Sentence\tLabel\na\tpos\nb\tpos"),
        ("a.csv", "text,label\na,pos\n\ufefftext,label\nb,pos"),
        ("a.csv", "text,label\na,pos\nLabel,Text\npos,b"),
        ("a.csv", ",text,label,,\n0,a,pos,,\n1,b,pos,,"),
        ("a.csv", '"id, old",text,label\n0,a,pos\n1,b,pos'),
    ],
)
def test_formats_of_a_table(tmp_path, name, content):
    rows = read_all(tmp_path, {name: content})[0]["train"]
    assert [row.fields for row in rows] == [["a", "pos"], ["b", "pos"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label,,\nslow, dull,neg", r"a\.csv, line 2: 3 fields"),
        ("a.csv", "tweet,label\na,pos", r"a\.csv.*tweet, label.*--columns text=NAME"),
        ("a.xlsx", "PK", r"a\.xlsx.*Save it as CSV"),
        ("a.json", json.dumps([*records("a"), {"text": "b"}]), "record 2: label is missing"),
        ("a.json", json.dumps(records("a", label=[1])), "record 1: label must be text"),
        ("a.json", json.dumps(records(*"ab"))[:-9], r"a\.json: cut short"),
        ("info.json", json.dumps({"text": {"a": 1}, "label": {"a": 1}}), "no usable file"),
    ],
)
def test_a_table_that_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {name: content})


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("test.xlsx", "PK", "Save it as CSV"),
        ("val/data.parquet", "PAR1", "Save it as CSV"),
        ("test.csv", "b,pos\nc,neg", "header must name text, label"),
        ("test.csv", "text,polarity\nb,pos", "--columns label=NAME"),
        ("test.jsonl", '{"body": "b", "stars": 1}', "--columns text=NAME label=NAME"),
        ("test.json", '{"text": {"0": "b"}, "label": {"0": "pos"}}', "must have text, label"),
    ],
)
def test_held_out_data_is_never_skipped(tmp_path, name, content, remedy):
    with pytest.raises(InputError, match=f"{name} seems to hold (test|val) data.*{remedy}"):
        read(tmp_path, {"train.csv": table("a"), name: content})


@pytest.mark.parametrize("content", ["index,text\n0,c", "text,label\nc,"])
def test_val_serves_for_a_test_file_without_labels(tmp_path, content):
    files = {"train.csv": table(*"ade"), "dev.csv": table("b"), "test.csv": content}
    splits, reading = read_all(tmp_path, files)
    reading.complete(splits, lambda rows: (rows[1:], rows[:1]), shared_by(lambda row: row.place))
    notes = reading.finish({name: len(rows) for name, rows in splits.items()})
    assert notes[1:3] == [
        "val: 1 examples from the training data.",
        "test: 1 examples from dev.csv.",
    ]
    assert notes[-1].startswith("Not used: test.csv, since it")


def test_everything_is_accounted_for(tmp_path):
    files = {f"photos/{i}/a.jpg": "" for i in range(50)}
    files |= {"train.csv": "text,label\na,pos\nb,\ntext,label\nc,", "all.csv": table("z")}
    assert read(tmp_path, {**files, "copy/train.csv": files["train.csv"]})[1] == [
        "train: 1 texts from train.csv.",
        f"1 row is left out, since it repeats the header: {tmp_path}/train.csv, line 4.",
        "2 rows are left out, each since its label is empty. "
        f"The first is {tmp_path}/train.csv, line 3.",
        "Not used: all.csv, since its name gives no split, and another is named train.",
        "Not used: copy/train.csv, since it is a copy of train.csv.",
        "Not used: 50 files in photos/ (such as a.jpg), each since this task has no use for it.",
    ]


MARKED = "text,label,Split\na,pos,\uff34rain\nb,pos,dev\nc,pos,TEST\nd,pos,unsup"


def test_a_split_column(tmp_path):
    splits, notes = read(tmp_path, {"all.csv": MARKED})
    assert splits == {"train": "a", "val": "b", "test": "c"}
    assert "its split is not train, val or test" in notes[-1]
    assert read(tmp_path, {}, columns=["split="])[0] == {"train": "abcd"}
    other = {"all.csv": MARKED.replace("Split", "use")}
    assert read(tmp_path, other, columns=["split=use"])[0] == splits


def test_a_split_column_beside_names(tmp_path):
    assert read(tmp_path / "a", {"train.csv": MARKED})[0] == {
        "train": "ad",
        "val": "b",
        "test": "c",
    }
    stale = table("b", header="text,label,split", more=",train")
    assert read(tmp_path / "b", {"train.csv": table("a"), "test.csv": stale})[0]["test"] == "b"
    with pytest.raises(InputError, match="line 4: split is TEST, but another file"):
        read(tmp_path / "b", {"train.csv": MARKED})
    with pytest.raises(InputError, match="line 2: split is '2', not train"):
        read(tmp_path / "c", {"all.csv": stale.replace("train", "2")})


def test_where_and_further_columns(tmp_path):
    rows = [
        *records("a", Lang="EN", n=1.0),
        *records("b", Lang="zh", n=1),
        *records("c", Lang="en"),
    ]
    files = {"train.json": json.dumps(rows)}
    assert read(tmp_path, files, where=["lang=en"])[0] == {"train": "ac"}
    assert read(tmp_path, files, where=["lang=en", "lang=zh", "n=1"])[0] == {"train": "ab"}
    assert read_all(tmp_path, files)[0]["train"][1].more == {"lang": "zh", "n": "1"}
    for where, message in {
        "lang=de": "lang is EN, zh",
        "x=1": "no column x",
        "en": "=VALUE",
    }.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path, files, where=[where])


def test_columns_names_any_other(tmp_path):
    files = {"a.csv": "tweet,text,label\na,b,pos"}
    assert read(tmp_path, files, columns=["text=Tweet"])[0] == {"train": "a"}
    for flag, message in {
        "text=twit": "text=twit: the columns are",
        "x=tweet": "no role x",
    }.items():
        with pytest.raises(InputError, match=message):
            read(tmp_path, files, columns=[flag])


def test_natural_is_never_val_whatever_its_name(tmp_path):
    root, expected = tmp_path / "data", {"train": "a", "natural": "b"}
    files = {"train.csv": table("a"), "val.csv": table("b")}
    assert read(root, files, natural=root / "val.csv")[0] == expected
    assert read(root, files, natural="val.csv")[0] == expected
    (copy := tmp_path / "train.csv").write_text(table("b"))
    assert read(root, files, natural=copy)[0] == expected
    copy.write_text("b,pos")
    with pytest.raises(InputError, match="seems to hold natural data"):
        read(root, files, natural=copy)


def test_labels_as_spreadsheets_write_them():
    given = ["2.0", "2,0", "1,000", "2.5", "#1"]
    assert [plain_label(text, "") for text in given] == ["2", "2", "1,000", "2.5", "#1"]
    for text in ("#N/A", "#REF!", "#DIV/0!", "NaN"):
        with pytest.raises(InputError, match="marks a missing value"):
            plain_label(text, "")


def complete(root, files):
    splits, reading = read_all(root, files)
    reading.complete(splits, lambda rows: (rows[1:], rows[:1]), shared_by(lambda x: x.fields[0]))
    return reading.notes


@pytest.mark.parametrize("name", ["trainval.csv", "Train and Dev/a.csv", "all.csv"])
def test_a_file_that_includes_a_held_out_one_is_not_trained_on(tmp_path, name):
    with pytest.raises(InputError, match=f"{name} would be trained on, but all 2 test examples"):
        complete(tmp_path, {name: table(*"abcd"), "val.csv": table(*"cd")})


def test_an_overlap_that_the_data_asks_for_is_noted(tmp_path):
    named = {"train.csv": table(*"abc"), "test.csv": table("c")}
    marked = {"all.csv": "text,label,split\na,pos,train\nc,pos,train\nc,pos,test"}
    for folder, files in {"named": named, "marked": marked}.items():
        assert complete(tmp_path / folder, files) == [
            "1 test examples are in the training split too."
        ]


def test_the_name_of_the_whole_archive_does_not_make_its_files_train(tmp_path):
    read(tmp_path / "a", {"reviews.csv": table("a")})
    (tmp_path / "a/unseen.csv").write_text(table("b"))
    shutil.make_archive(tmp_path / "training_data", "zip", tmp_path / "a")
    with pytest.raises(InputError, match="Different files could be the train split"):
        read(tmp_path / "training_data.zip", {})


@pytest.mark.parametrize("keys", [["data", "test"], ["train", "test"], ["test"]])
def test_a_split_inside_a_json_object_is_neither_lost_nor_trained_on(tmp_path, keys):
    with pytest.raises(InputError, match='holds a split under "test"'):
        read(tmp_path, {"a.json": json.dumps({key: records(key) for key in keys})})


@pytest.mark.parametrize(
    ("column", "values", "note"),
    [
        ("Usage", "Training PublicTest", "--columns split=usage"),
        ("is_test", "0 1", "is_test of"),
        ("split", "train unseen", "1 rows of"),
    ],
)
def test_a_column_that_may_mark_held_out_rows_is_named(tmp_path, column, values, note):
    rows = [f"text,label,{column}", *(f"a,pos,{value}" for value in values.split())]
    assert note in read(tmp_path, {"train.csv": "\n".join(rows)})[1][1]


def test_natural_is_told_from_a_file_of_the_same_name(tmp_path):
    read(tmp_path / "cp", {"test.csv": table("c")})
    files = {"train.csv": table("a"), "test.csv": table("b")}
    assert read(tmp_path / "data", files, natural=tmp_path / "cp/test.csv")[1][1:] == [
        "test: 1 texts from test.csv.",
        "natural: 1 texts from cp/test.csv.",
    ]
