import itertools
import re

import jax
import numpy as np
import pytest
from flax import nnx

from cvljax import train
from cvljax.cli import main
from cvljax.data.text import read_edits
from cvljax.tasks import Sentiment
from cvljax.train import InputError
from cvljax.train._batches import load
from tests.helpers import close

SMALL = {"hidden": 8, "embedding": 4, "batch_size": 16, "buckets": 1, "learning_rate": 0.05}
SMALL |= {"steps": 60, "dropout": 0.0, "word_dropout": 0.0, "output_dropout": 0.0}
TREE = "({0} (2 {2}) ({0} ({0} {1}) (2 {3})))"
EDITS = """Sentiment\tText\tbatch_id
Positive\tthe good film\t1
Negative\tthe bad<br />film\t1
Negative\ta bad plot\t2
Positive\ta bad plot\t2
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("reviews")
    parts = (("the", "a", "this", "my"), ("film", "plot", "cast", "score", "end"))
    trees = [
        TREE.format(*mood, *words)
        for mood, *words in itertools.product(((0, "bad"), (3, "good")), *parts)
    ]
    (root / "trees.txt").write_text("\n".join(trees))
    (root / "edits.tsv").write_text(EDITS)
    return root


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("tree-lstm", "erm"),
        *(
            pytest.param(model, method, marks=pytest.mark.wide)
            for model, method in itertools.product(("lstm", "tree-lstm"), Sentiment.methods[1:])
        ),
    ],
)
def test_from_training_to_the_word_that_matters(files, tmp_path, capsys, model, method):
    # The explained text has unknown words, which a model ignores only if it has met some.
    settings = SMALL | {"word_dropout": 0.15, "steps": 120}
    task = Sentiment(model=model, method=method, edits=files / "edits.tsv", **settings)
    found = train.fit(task, tmp_path, data=files / "trees.txt", devices=1, verbose=False)["metrics"]
    assert found["test"]["accuracy"] == 100
    names = ("accuracy_originals", "accuracy_edits", "accuracy_both", "accuracy")
    assert [found["edits"][name] for name in names] == [100, 50, 50, 75]
    page = tmp_path / "why.html"
    assert main(["explain", str(tmp_path), "--text", "The good <b>", "--out", str(page)]) == 0
    printed = capsys.readouterr().out
    assert "The label is positive" in printed
    assert re.search(r"Taking 1 of the 5 words .* to negative: The \[good → bad\] < b >", printed)
    assert "< b >" not in page.read_text()


def test_a_tree_keeps_its_neutral_phrases_shape_and_not_their_labels(files):
    data = load(Sentiment(model="tree-lstm", **SMALL), files / "trees.txt")
    batch = data.splits["train"][np.arange(1)]
    assert data.info["labels"] == ["negative", "positive"]
    assert batch["merges"][0, 0].tolist() == [[1, 2], [0, 1], [-1, -1]]
    # The words' labels, and the merges'. The root's is the example's own.
    assert batch["phrase_labels"][0, 0].T.tolist() == [[-1, 0, -1], [0, -1, -1]]


def test_long_reviews_are_read_whole(tmp_path):
    rows = [f"{'word ' * (300 + row)},{row % 2}" for row in range(20)]
    (tmp_path / "reviews.csv").write_text("\n".join(["review,sentiment", *rows]))
    data = load(Sentiment(model="tree-lstm"), tmp_path)
    assert sum(split.lengths.sum() for split in data.splits.values()) == sum(range(300, 320))
    assert any("balanced" in note for note in data.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EDITS.replace("plot\t2\nP", "plot\t3\nP"), "line 4: the next row must be this text's"),
        (EDITS + "Positive\talone\t3\n", "line 6: the next row"),
        (EDITS.replace("batch_id", "other"), "must name text, label, batch_id"),
    ],
)
def test_edits_must_come_in_pairs(tmp_path, content, message):
    (tmp_path / "edits.tsv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_edits(tmp_path, [])


def test_the_shared_edits_are_pairs_with_opposite_labels(shared):
    texts = read_edits(shared("data/imdb_cad"), [])
    assert len(texts) == 2 * 488
    assert all(a.label != b.label for a, b in zip(texts[::2], texts[1::2], strict=True))


def test_the_paper_preset_has_two_optimisers():
    task, info = Sentiment.from_preset("paper"), {"words": "ab", "tuned": 2, "embedding": 3}
    model = nnx.eval_shape(lambda: task.build({**info, "labels": "xy"}, nnx.Rngs(0)))
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), nnx.state(model, nnx.Param))
    optimizer, grads = task.optimizer(), jax.tree.map(lambda x: x + 3, params)
    updates, _ = jax.jit(lambda: optimizer.update(grads, optimizer.init(params), params))()
    close(updates["encoder"]["words"]["change"][...], np.full((2, 3), -0.1 * 3))
    close(updates["head"]["bias"][...], [-0.05, -0.05])


def test_a_list_of_labels_is_not_read_as_one_label(tmp_path):
    (tmp_path / "reviews.jsonl").write_text('{"text": "fine", "label": [1, 2]}')
    with pytest.raises(InputError, match="line 1: label must be text or a number"):
        load(Sentiment(), tmp_path)


def test_a_fraction_keeps_every_label_and_the_other_splits(files):
    whole, least = (
        load(Sentiment(fraction=share, phrases=False, **SMALL), files / "trees.txt").splits
        for share in (1, 0.01)
    )
    assert sorted(least["train"][np.arange(len(least["train"]))]["label"].tolist()) == [0, 1]
    assert (len(whole["train"]), len(least["test"])) == (32, len(whole["test"]))
