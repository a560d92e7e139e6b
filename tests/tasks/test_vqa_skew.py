"""`cvljax split --prior`."""

import collections
import json

import numpy as np
import pytest

from cvljax.cli import main
from cvljax.tasks import VQA, split_by_priors
from cvljax.train import InputError

ANSWERS = {"Is it big?": ["yes", "no"], "Is it wet?": ["yes", "no"], "Where?": list("wxyz")}


def write(folder, order=slice(None)):
    """Laid out as SLAKE is: two columns name the image, and every file has the same name."""
    rng = np.random.default_rng(0)
    records = [
        {"img_id": image, "img_name": f"lab{image}/source.jpg", "q_lang": language}
        | {"question": text, "answer": rng.choice(answers)}
        for image in range(600)
        for language, asked in {
            "en": ANSWERS | {"What?": ["scan"]},
            "zh": {"Na?": ["shang"]},
        }.items()
        for text, answers in asked.items()
    ]
    folder.mkdir()
    (folder / "train.json").write_text(json.dumps(records[order]))
    return folder / "train.json"


def read(folder):
    names = ("train", "test", "natural")
    return {s: json.loads((folder / f"skewed_{s}.json").read_text("utf-8")) for s in names}


def share(records, text, answers):
    return np.mean([r["answer"] in answers for r in records if r["question"] == text])


def test_train_has_the_prior_test_its_reverse_and_no_image_is_shared(tmp_path, capsys):
    flags = ["--out", str(out := tmp_path / "out"), "--where", "q_lang=en", "--prior", "0.9"]
    assert main(["split", str(write(tmp_path / "data")), *flags]) == 0
    assert "and 400 natural questions" in capsys.readouterr().out
    splits = read(out)
    images = [{record["image"] for record in records} for records in splits.values()]
    assert [*map(len, images), len(set().union(*images))] == [400, 100, 100, 600]
    for text, answers in ANSWERS.items():
        counts = collections.Counter(r["answer"] for r in splits["train"] if r["question"] == text)
        favoured = dict(counts.most_common(len(answers) // 2))
        found = [share(records, text, favoured) for records in splits.values()]
        assert (np.abs(np.subtract(found, [0.9, 0.1, 0.5])) < [0.005, 0.02, 0.15]).all()

    turned = write(tmp_path / "turned", slice(None, None, -1))
    split_by_priors(turned, tmp_path / "again", prior=0.9, where=["q_lang=en"])
    assert {name: records[::-1] for name, records in read(tmp_path / "again").items()} == splits
    split_by_priors(turned, tmp_path / "other", prior=0.9, where=["q_lang=en"], seed=1)
    assert {record["image"] for record in read(tmp_path / "other")["test"]} != images[1]

    loaded = VQA(blind=True, method="erm", group_by=("q_lang",)).load(out, None).splits
    sizes = {name: len(loaded[name]) for name in splits}
    sizes["train"] += len(loaded["val"])
    assert sizes == {name: len(records) for name, records in splits.items()}


def test_one_answer_can_be_favoured_in_every_wording(tmp_path):
    table, out = write(tmp_path / "data"), tmp_path / "out"
    split_by_priors(table, out, prior=0.98, by="answer_type", favour=["Yes"])
    for name, expected in {"train": 0.98, "test": 0.02}.items():
        yes = [r["answer"] == "yes" for r in read(out)[name] if r["answer"] in ("yes", "no")]
        assert np.mean(yes) == pytest.approx(expected, abs=1 / len(yes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": 98}, "at most 1"),
        ({"favour": ["yes"]}, "Give --prior"),
        ({"prior": 0.9, "favour": ["maybe"]}, "--favour maybe"),
        ({"prior": 0.9, "where": ["q_lang=zh"]}, "No wording has two answers"),
        ({"prior": 0.9, "where": ["img_id=3"]}, "too few images"),
    ],
)
def test_a_split_that_cannot_be_made_writes_nothing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        split_by_priors(write(tmp_path / "data"), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
