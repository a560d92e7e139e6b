"""Auditing a model that is not ours, from Python and from the command line."""

import csv
import json
import sys

import numpy as np
import pytest
from PIL import Image

from cvljax.audit import audit_model
from cvljax.cli import main
from tests.files import COLOURS, write_photographs

MODEL = """
from pathlib import Path

def answer(questions, images):
    log = Path("asked.txt")
    if Path("broken").exists() and log.exists():
        return {failure}
    with log.open("a") as file:
        file.writelines(f"{{q}} {{x.filename}}\\n" for q, x in zip(questions, images))
    colours = ["Red." if x.getpixel((0, 0))[0] > 127 else "Blue." for x in images]
    return [c if "colour" in q else "two" for q, c in zip(questions, colours)]

def skim(premises, hypotheses):
    return ["no" if "not" in each else "yes" for each in hypotheses]

def one(questions):
    return questions
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Photographs with a table, and a model that sees their colour but guesses every count."""
    write_photographs(tmp_path / "data", range(120))
    (tmp_path / "theirs.py").write_text(MODEL.format(failure="1 / 0"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("theirs", None)


def audited(capsys, *flags, function="answer", data="data"):
    assert main(["audit", f"theirs:{function}", "--data", data, "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def verdicts(audit, column):
    return {each["value"]: each["verdict"] for each in audit["groups"] if each["column"] == column}


def asked(folder):
    return (folder / "asked.txt").read_text().splitlines()


def test_the_command_finds_the_guessed_type_and_asks_nothing_twice(folder, capsys):
    audit = audited(capsys, "--group-by", "Site")
    assert verdicts(audit, "question_type") == {"what colour": "none found", "how many": "shortcut"}
    assert set(verdicts(audit, "site")) == {"north", "south"}
    counts = next(each for each in audit["groups"] if each["value"] == "how many")
    assert (counts["favourite"], counts["lean"]["value"], counts["rare"]["value"]) == ("2", 100, 0)
    assert len(first := asked(folder)) == len(set(first)) == 240

    assert main(["audit", "theirs:answer", "--data", "data"]) == 0
    assert asked(folder) == first
    printed, page = capsys.readouterr().out, (folder / "audit.html").read_text("utf-8")
    for words in (
        "The model takes a shortcut in",
        "gives “2” to 100.0%",
        "commonest answer scores",
    ):
        assert words in " ".join(printed.split())
        assert words in page
    assert page.count("data:image/jpeg") == 4 + 4 + 8

    Image.new("RGB", (9, 9), "red").save(folder / "data" / "photos" / "1.png")
    audited(capsys)
    assert len(asked(folder)) == 242
    audited(capsys, "--fresh", "--budget", "30")
    assert 242 + 27 < len(asked(folder)) <= 242 + 30


@pytest.mark.parametrize(
    ("failure", "message"),
    [("1 / 0", "theirs.py, line 7: return 1 / 0"), ("questions[1:]", "15 answers for 16 inputs")],
)
def test_a_function_that_fails_loses_nothing(failure, message, folder, capsys):
    (folder / "theirs.py").write_text(MODEL.format(failure=failure))
    (folder / "broken").touch()
    assert main(["audit", "theirs:answer", "--data", "data"]) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert message in said
    assert "16 answers are saved" in said
    (folder / "broken").unlink()
    assert audited(capsys)["verdict"] == "shortcut"
    assert len(asked(folder)) == len(set(asked(folder))) == 240


def test_a_table_without_answers_gets_no_verdict(folder, capsys):
    with (table := folder / "data" / "questions.csv").open() as file:
        rows = [",".join(row[:2]) for row in csv.reader(file)]
    table.write_text("\n".join(rows))
    audit = audited(capsys)
    assert (audit["verdict"], audit["baselines"]) == ("too little data", {})
    counts = next(each for each in audit["groups"] if each["value"] == "how many")
    assert counts["inputs"]["image"]["survival"]["value"] == counts["inputs"]["image"]["chance"]


def test_a_pair_of_texts(folder, capsys):
    denied, happened = np.random.default_rng(0).random((2, 300)) < 0.5
    rows = (
        f"{i} {'ran' if h else 'sat'}\t{i} did {'not ' * int(d)}run\t{'no' if h == d else 'yes'}"
        for i, (d, h) in enumerate(zip(denied, happened, strict=True))
    )
    (folder / "pairs.tsv").write_text("\n".join(["Premise\tHypothesis\tLabel", *rows]))
    audit = audited(capsys, "--inputs", "premise", "hypothesis", function="skim", data="pairs.tsv")
    assert "The premise hardly helps" in audit["findings"][1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("theirs:answer", "with --data"),
        ("theirs:absent --data data", "no function named absent"),
        ("absent:answer --data data", "cannot be imported"),
        ("theirs:one --data data", "must take 2 lists"),
        ("theirs:answer --data data --group-by town", "--group-by town: the columns are"),
        ("theirs:answer --data data --split test", "the data has train"),
        ("theirs:answer --data data --out data", "is a folder"),
        ("theirs:answer --data data --inputs question", "two or more"),
    ],
)
def test_a_bad_command_names_its_cause_and_asks_nothing(command, message, folder, capsys):
    assert main(["audit", *command.split()]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (folder / "asked.txt").exists()


def test_one_call_on_lists_writes_a_page_in_which_text_stays_text(tmp_path):
    paths = [tmp_path / f"{i}.png" for i in range(100)]
    for i, path in enumerate(paths):
        Image.new("RGB", (4, 4), COLOURS[i % 2]).save(path)
    calls, odd = [], "<script>alert(1)</script>"

    def guess(questions, images):
        calls.extend(images)
        return [odd] * len(questions)

    def audit(**options):
        inputs = {"question": [odd] * 100, "image": paths}
        labels, groups = [odd, "blue"] * 50, {odd: [odd] * 100}
        return audit_model(guess, inputs, labels=labels, groups=groups, out=page, **options)

    page = tmp_path / "new" / "audit.html"
    found = audit(version="1")
    assert (found.verdict, found.baselines["The model"]) == ("shortcut", 50)
    assert sorted(calls) == sorted(paths)
    assert "data:image/jpeg" in page.read_text("utf-8")
    assert "<script" not in page.read_text("utf-8") + found._repr_html_()
    # Answers serve again only if the weights are said to be the same.
    for version, count in [("1", 100), ("2", 200), (None, 300), (None, 400)]:
        audit(version=version)
        assert len(calls) == count


def test_free_text_is_compared_by_what_it_says(tmp_path):
    said = {"a": "Two.", "b": "12 : 00", "c": "A t - shirt", "d": "boy ' s", "e": "12 : 05"}
    inputs, labels = (
        {"one": list(said), "two": list(said)},
        ["2", "12:00", "t-shirt", "boy's", "12"],
    )
    audit = audit_model(
        lambda one, _: [said[x] for x in one], inputs, labels=labels, out=tmp_path / "a.html"
    )
    assert "The accuracy on all 5 is 80.0%" in " ".join(audit.findings)


def test_the_question_only_baseline_never_sees_the_label_that_it_is_scored_on(tmp_path):
    questions = [f"what is {i}" for i in range(40)] + ["is it red"] * 10
    labels = [f"thing {i}" for i in range(40)] + ["yes"] * 7 + ["no"] * 3
    inputs = {"question": questions, "image": list(map(str, range(50)))}
    audit = audit_model(lambda q, _: q, inputs, labels=labels, out=tmp_path / "a.html")
    _, commonest, alone, *_ = audit.baselines.values()
    assert commonest == alone == 100 * 7 / 50
