"""What the tasks on sentences make of users' text, without training."""

import numpy as np
import pytest
from flax import nnx

from cvljax.tasks import Parse, Sentiment, TreeNLI
from cvljax.tasks.text._input import Sentences
from cvljax.tasks.text._parse import name_relations
from cvljax.train import InputError, Trained
from cvljax.train._batches import load
from tests import samples
from tests.data.test_prepared import foreign, library

RAW = "It isn't  bad (really), $5."


def untrained(task, path):
    info = load(task, path).info
    return Trained(task.build(info, nnx.Rngs(0)), info, path)


def test_chinese_gets_a_vocabulary_and_an_empty_one_gets_a_warning(tmp_path):
    kinds = {"好": "Good", "难": "Bad"}
    rows = (f"这部{x}片很{word}看,{y}" for x in "老新长短大小影港" for word, y in kinds.items())
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]), "utf-8")
    data, old = load(Sentiment(), tmp_path), load(Sentiment(tokenizer="legacy"), tmp_path)
    assert set("这部片很好难看") <= set(data.info["words"])
    assert "Warning" not in " ".join(data.notes)
    assert old.info["words"] == [""]
    assert "Unknown words are 100.0% of train" in " ".join(old.notes)
    assert "the vocabulary is empty" in " ".join(old.notes)


def test_predict_gives_back_the_users_text_and_labels(tmp_path):
    samples.write(
        tmp_path / "a.csv", ["tweet,label", *(f"{t},{y.title()}" for t, y in samples.TEXTS)]
    )
    task = Sentiment(hidden=2, embedding=2, columns=("text=tweet",))
    trained = untrained(task, tmp_path / "a.csv")
    samples.write(tmp_path / "new.csv", ["id,tweet", f'1,"{RAW}"'])
    for query in (Sentences(text=(RAW,)), Sentences(file=tmp_path / "new.csv")):
        (row,) = task.predict(trained, query)
        assert row["text"] == RAW
        assert row["label"] in ("Good", "Bad")


def test_accuracy_is_grouped_by_a_further_column(tmp_path):
    rows = [f"{t},{y},{y[0]}" for t, y in samples.TEXTS]
    samples.write(tmp_path / "a.csv", ["text,label,Genre", *rows])
    task = Sentiment(hidden=2, embedding=2, group_by=("Genre",))
    model, test = untrained(task, tmp_path).model, load(task, tmp_path).splits["test"]
    model.head.bias[...] = np.float32([0, 99])
    (table,) = task.tables(model, {"test": test}).values()
    good = int(test.by_example["label"].sum())
    found = [(row["value"], row["examples"], row["accuracy"]) for row in table]
    assert found == [("b", len(test) - good, 0), ("g", good, 100)]
    with pytest.raises(InputError, match="--group-by year: the columns are genre"):
        load(Sentiment(group_by=("year",)), tmp_path)


def test_a_natural_split_changes_nothing_else(tmp_path):
    samples.texts(tmp_path)
    samples.vectors(tmp_path)
    (tmp_path / "vectors.txt").write_text((tmp_path / "vectors.txt").read_text() + "yak 1 2 3 4")
    settings = {"glove": tmp_path / "vectors.txt", "extra_words": 0}
    plain = load(Sentiment(**settings), tmp_path)
    samples.write(tmp_path / "wild.csv", ["text,label", "a good yak,GOOD"])
    data = load(Sentiment(natural=tmp_path / "wild.csv", **settings), tmp_path)
    assert data.info == plain.info
    assert all(data.splits[name].digest() == split.digest() for name, split in plain.splits.items())
    assert "natural: 1 examples from wild.csv." in data.notes
    assert "Not used" not in " ".join(data.notes)


def test_a_parsers_conllu_has_the_users_text_and_relations(tmp_path):
    samples.treebank(tmp_path)
    path = tmp_path / "trees.conllu"
    path.write_text(path.read_text().replace("nsubj", "SBJ").replace("root", "ROOT"))
    task = Parse(method="crf", hidden=2, embedding=2, layers=1)
    trained = untrained(task, tmp_path)
    assert trained.info["labels"] == ["amod", "det", "ROOT", "SBJ"]
    (row,) = task.predict(trained, Sentences(text=(RAW,)))
    number, text, *words = (line.split("\t") for line in row["conllu"].splitlines()[:-1])
    assert (number, text, row["text"]) == (["# sent_id = 1"], [f"# text = {RAW}"], RAW)
    joined = "".join(word[1] + " " * (word[9] != "SpaceAfter=No") for word in words)
    assert joined.split() == RAW.split()
    assert [word[7] for word in words if word[6] == "0" or word[7] == "ROOT"] == ["ROOT"]


@pytest.mark.parametrize(
    ("info", "names"),
    [
        ({"labels": ["obj", "root"]}, ["root", "obj"]),
        (
            {"labels": ["Obj", "Pred"], "root_labels": ["Pred"], "inner_labels": ["Obj"]},
            ["Pred", "Obj"],
        ),
        ({"labels": ["root"]}, ["root", "dep"]),
    ],
)
def test_only_the_roots_arc_has_the_roots_relation(info, names):
    backwards = np.eye(2)[:, : len(info["labels"])]
    assert name_relations((0, 0), backwards, info) == names


def test_tfdss_multinli(tmp_path):
    kinds = library().features
    rows = [{"premise": t, "hypothesis": "a", "label": y} for t, y in samples.TEXTS]
    features = {"premise": kinds.Text(), "hypothesis": kinds.Text()}
    features["label"] = kinds.ClassLabel(names=["bad", "good"])
    splits = {"train": rows[7:], "validation_matched": rows[:3], "validation_mismatched": rows[3:7]}
    data = load(TreeNLI(), foreign(tmp_path, features, splits))
    assert len(data.splits["test"]) == 7
    assert "validation_matched+validation_mismatched" in data.notes[2]
