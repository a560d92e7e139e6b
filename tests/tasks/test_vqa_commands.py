"""predict, explain and split, as a user calls them."""

import collections
import json

import numpy as np
import pytest
from PIL import Image

from cvljax import train
from cvljax.cli import main
from cvljax.tasks import VQA, split_by_priors
from cvljax.train import InputError
from tests.files import features_of, vqa_records, write_images, write_tsv, write_vqa_cp

SMALL = {"hidden": 16, "embedding": 4, "region_width": 8, "batch_size": 16, "dropout": 0.0}
ASK = ["--question", "What color is it?"]


def fit(folder, **settings):
    task = VQA(steps=150, learning_rate=0.01, image_size=32, **SMALL, **settings)
    before = set((folder / "data").iterdir())
    result = train.fit(task, folder / "run", data=folder / "data", devices=1, verbose=False)
    assert set((folder / "data").iterdir()) == before
    assert result["metrics"]["test"]["accuracy"] == 100
    assert result["metrics"]["test_shuffled"]["accuracy_yes_no"] == 100
    assert result["metrics"]["test_shuffled"]["accuracy_other"] < 90
    assert "accuracy_number" not in result["metrics"]["test"]
    return result


@pytest.mark.wide
def test_a_run_on_stored_features(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    write_vqa_cp(data)
    write_tsv(data / "trainval_resnet101_faster_rcnn_genome_36.tsv")
    result, run = fit(tmp_path, answer_loss="sigmoid"), str(tmp_path / "run")
    (audit,) = result["tables"].values()
    assert {row["type"]: row["new image"] == 100 for row in audit} == {
        "is it": True,
        "what color": False,
    }
    assert "Shortcut audit" in (tmp_path / "run" / "report.html").read_text("utf-8")

    np.save(tmp_path / "new.npy", features_of(101))
    for image, answer in [
        ("32", "red"),
        ("COCO_val2014_000000000033.jpg", "blue"),
        (tmp_path / "new.npy", "blue"),
    ]:
        assert main(["predict", run, *ASK, "--image", str(image), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)[0]["answer"] == answer

    records, asked = vqa_records(range(20, 40)), tmp_path / "test-dev2015_questions.json"
    asked.write_text(json.dumps({"questions": records["questions"]}))
    assert (
        main(["predict", run, "--questions", str(asked), "--out", str(tmp_path / "out.json")]) == 0
    )
    assert json.loads((tmp_path / "out.json").read_text()) == [
        {"question_id": each["question_id"], "answer": each["multiple_choice_answer"]}
        for each in records["annotations"]
    ]

    (asked := tmp_path / "new.csv").write_text("img_name,question\n33.jpg,What color is it?")
    capsys.readouterr()
    assert main(["predict", run, "--questions", str(asked), "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    assert (row["image"], row["answer"], row["probability"] > 0.5) == ("33.jpg", "blue", True)

    # "Is it ...?" is always answered yes, so taking out far too much of the prior loses those.
    over = ["--subtract-prior", "50", "--json"]
    assert main(["evaluate", run, "--devices", "1", "--group-by", "answer_type", *over]) == 0
    without = json.loads(capsys.readouterr().out)
    assert without["metrics"]["test"]["accuracy_yes_no"] == 0
    groups = without["tables"]["Accuracy by answer_type, in percent"]
    assert {row["accuracy"] for row in groups if row["value"] == "yes/no"} == {0}
    assert main(["predict", run, "--question", "Is it there?", "--image", "32", *over]) == 0
    assert json.loads(capsys.readouterr().out)[0]["answer"] != "yes"

    np.save(tmp_path / "wide.npy", np.zeros((2, 6)))
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.png")
    for flags, message in [
        ([*ASK, "--image", "77"], "The first is 77"),
        ([*ASK, "--image", tmp_path / "wide.npy"], "(regions, 5)"),
        ([*ASK, "--image", tmp_path / "photo.png"], "bottom-up features"),
        ([*ASK, "--image", tmp_path / "absent.png"], "does not exist"),
        (ASK, "with --image"),
        ([*ASK, "--image", "1", "--out", tmp_path], "is a folder"),
        (["--question", "?", "--image", "1"], "at least one word"),
    ]:
        assert main(["predict", run, *map(str, flags)]) == 2
        assert message in capsys.readouterr().err

    for path in data.glob("*_train_*"):
        path.unlink()
    again = train.evaluate(VQA, run, data=data.rename(tmp_path / "test only"), devices=1)
    assert again["metrics"]["test"] == result["metrics"]["test"]


@pytest.mark.wide
def test_a_run_on_pictures_explains_a_new_one(tmp_path):
    (tmp_path / "data").mkdir()
    write_vqa_cp(tmp_path / "data")
    write_images(tmp_path / "images.zip")
    fit(tmp_path, method="mixup", images=tmp_path / "images.zip", encoder="scratch")
    Image.new("RGB", (50, 20), "blue").save(photo := tmp_path / "photo.png")
    page, question = tmp_path / "pages" / "why.html", "What <color> is it?"
    answer, regions, image, *_ = train.explain(
        VQA, tmp_path / "run", page, question=question, image=photo
    )
    assert answer.tables["Answers"][0]["answer"] == "blue"
    assert regions.tables["The heaviest"] == [{"region": 0, "weight": 1}]
    assert "changes the answer to red" in image.text[0]
    assert len(image.figures) - 1 == len(image.tables["The nearest real images"]) == 4
    assert "&lt;color&gt;" in page.read_text("utf-8")
    assert "<color>" not in page.read_text("utf-8")


def write_table(folder, order=slice(None)):
    rng, folder = np.random.default_rng(0), folder / "data"
    rows = [
        f"{kind} is {row},{rng.choice(list('abcdefghijklmnop'))}x,{row % 50}"
        for row, kind in enumerate(rng.choice(["what", "where", "which", "who"], 900))
    ]
    folder.mkdir(parents=True)
    (folder / "all.csv").write_text("\n".join(["question,answer,image_id", *rows[order]]))
    return folder


def test_the_split_changes_the_priors_whatever_the_order_and_vqa_reads_it(tmp_path):
    def sides(folder):
        splits = VQA(blind=True).load(folder, None).splits
        return splits["train"].questions + splits["val"].questions, splits["test"].questions

    assert main(["split", str(write_table(tmp_path)), "--out", str(tmp_path / "out")]) == 0
    split_by_priors(write_table(tmp_path / "turned", slice(None, None, -1)), tmp_path / "again")
    (learned, test), (_, again) = sides(tmp_path / "out"), sides(tmp_path / "again")
    assert len({q.text for q in learned + test}) == 900
    assert 290 <= len(test) <= 315
    assert {q.text for q in test} == {q.text for q in again}
    pairs = [
        collections.Counter((q.question_type, q.consensus) for q in s) for s in (learned, test)
    ]
    assert not pairs[0] & pairs[1]
    assert {part for pair in pairs[1] for part in pair} <= {
        part for pair in pairs[0] for part in pair
    }
    assert "where is: test" in (tmp_path / "out" / "priors.svg").read_text("utf-8")
    with pytest.raises(InputError, match="not an empty folder"):
        split_by_priors(tmp_path / "data", tmp_path / "out")
