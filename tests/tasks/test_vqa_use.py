"""From a folder of photographs to a finding, a debiased run, predictions and pages."""

import csv
import html
import json
import shlex
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from cvljax import train
from cvljax.cli import main
from cvljax.tasks import VQA
from cvljax.tasks.vqa import _explain
from tests.files import COLOURS, count_of, write_photographs
from tests.runs import log, parsed

pytestmark = pytest.mark.wide

SMALL = {"hidden": 16, "embedding": 4, "region_width": 8, "batch_size": 16, "dropout": 0.0}
TASK = VQA(
    method="erm",
    steps=150,
    eval_every=30,
    learning_rate=0.01,
    image_size=32,
    encoder="scratch",
    group_by=("site",),
    choose_weights="worst-group",
    **SMALL,
)
COLOUR = "What colour is it?"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It learns the colours, and can only guess the counts."""
    folder = tmp_path_factory.mktemp("my photographs")
    data = write_photographs(folder / "data", range(800))
    train.fit(TASK, folder / "run", data=data, devices=1, verbose=False)
    return folder / "run"


def result_of(run):
    return json.loads((run / "result.json").read_text())


def test_the_report_opens_with_the_finding_and_a_command_that_works(run):
    result, page = result_of(run), (run / "report.html").read_text("utf-8")
    assert page.index("takes a shortcut") < page.index("--method rival") < page.index("<table")
    assert f"--out {shlex.quote(str(run.resolve()))}-rival" in html.unescape(page)
    audit = json.loads((run / "audit.json").read_text())
    verdicts = {each["value"]: each["verdict"] for each in audit["groups"]}
    assert (verdicts["how many"], verdicts["what colour"]) == ("shortcut", "none found")
    command = shlex.split(result["advice"][0][1])[1:]
    assert parsed(command) == [VQA(**{**vars(TASK), "method": "rival"})]
    assert command[command.index("--data") + 1] == str(run.parent / "data")
    for setting, shown in [("learning_rate", True), ("strength", False), ("noise", False)]:
        assert (f">{setting}<" in page) == shown


def test_the_worst_group_is_reported_and_chooses_the_weights(run):
    result = result_of(run)
    rows = [x for x in result["tables"]["Accuracy by site, in percent"] if x["split"] == "val"]
    worst = min(rows, key=lambda row: row["accuracy"])
    assert result["worst_groups"]["val"]["value"] == worst["value"]
    assert result["counts"]["val"]["accuracy_worst_group"] == worst["questions"]
    curve = {x["step"]: x["accuracy_worst_group"] for x in log(run) if x["split"] == "val"}
    assert curve[result["selected_step"]] == max(curve.values()) == pytest.approx(worst["accuracy"])


def test_the_audit_command_takes_all_that_is_held_out(run, tmp_path, capsys):
    assert main(["audit", str(run), "--out", str(tmp_path / "audit.html"), "--json"]) == 0
    audit, result = json.loads(capsys.readouterr().out), result_of(run)
    whole, sizes = audit["groups"][0], [result["counts"][x]["examples"] for x in ("val", "test")]
    assert (audit["splits"], whole["examples"]) == (["val", "test"], sum(sizes))
    scores = [result["metrics"][name]["accuracy"] for name in ("val", "test")]
    assert whole["accuracy"]["value"] == pytest.approx(np.average(scores, weights=sizes))
    assert "data:image/jpeg" in (tmp_path / "audit.html").read_text("utf-8")


def test_all_new_data_is_scored_and_unknown_answers_do_not_flatter_the_loss(run, tmp_path):
    def scored():
        result = train.evaluate(VQA, run, data=new, devices=1, verbose=False)
        assert set(result["metrics"]) == {"test", "test_shuffled"}
        return result["metrics"]["test"], result["counts"]["test"]

    new = write_photographs(tmp_path / "new", images := range(1000, 1103))
    known, counts = scored()
    assert counts["examples"] == 206
    assert known["accuracy"] == pytest.approx(50 + 50 * np.mean([count_of(i) == 2 for i in images]))
    with (new / "questions.csv").open("a") as file:
        file.writelines(f"\n{i}.png,What colour is it now?,mauve,north" for i in images)
    mixed, counts = scored()
    assert (counts["examples"], counts["loss"]) == (309, 206)
    assert mixed["loss"] == pytest.approx(known["loss"], rel=1e-4)
    assert mixed["accuracy_ceiling"] == pytest.approx(200 / 3)
    assert mixed["accuracy"] == pytest.approx(known["accuracy"] * 2 / 3)


def test_predict_returns_the_users_rows_with_answers(run, tmp_path):
    table = write_photographs(tmp_path / "new", range(1000, 1003)) / "questions.csv"
    table.write_text(table.read_text().replace("north", "=1+1").replace(",", ";"))
    out = tmp_path / "predictions.csv"
    assert main(["predict", str(run), "--questions", str(table), "--out", str(out)]) == 0
    rows = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    own = ["Image", "Question", "given_Answer", "Site"]
    assert list(rows[0]) == [*own, "question", "image", "answer", "probability"]
    assert [row["answer"] for row in rows] == ["red", "2", "blue", "2", "red", "2"]
    assert [float(row["probability"]) > 0.9 for row in rows] == [True, False] * 3
    assert rows[-1]["Site"] == "'=1+1"


def test_a_loaded_run_predicts_on_lists_and_a_second_call_compiles_nothing(run, tmp_path):
    pictures = [Image.new("RGB", (50, 20), COLOURS[i % 2]) for i in range(3)]
    pictures[1].save(path := tmp_path / "blue.png")
    images, loaded = (
        [pictures[0], path, np.asarray(pictures[2]), str(path)],
        train.load_run(VQA, run),
    )
    rows = loaded.predict(question=[COLOUR] * 4, image=images)
    assert [row["answer"] for row in rows] == [*COLOURS, *COLOURS]
    assert rows[1]["probability"] == pytest.approx(
        loaded.predict(question=COLOUR, image=path)[0]["probability"], abs=1e-5
    )
    with jax.no_tracing():
        again = loaded.predict(question=["How many are there, please?", COLOUR], image=images[:2])
    assert again[1]["answer"] == "blue"
    with pytest.raises(train.InputError, match="2 questions, but 4 images"):
        loaded.predict(question=[COLOUR] * 2, image=images)


def test_explain_shows_what_matters_and_leaves_the_query_out(run, tmp_path):
    loaded, own = train.load_run(VQA, run), run.parent / "data" / "photos" / "1.png"
    opening, regions, image, question, _, words = loaded.explain(
        tmp_path / "why.html", question=COLOUR, image=own
    )
    assert "unsure" not in " ".join(opening.text)
    assert regions.figures
    assert next(iter(image.figures)).startswith("Moved towards")
    # Every blue picture is a copy of the query, so only red ones are its neighbours.
    assert all("The model answers red" in title for title in image.figures)
    [neighbour] = question.tables["The nearest real questions"]
    assert (neighbour["question"], neighbour["the model's answer"]) == ("How many are there?", "2")
    whole, without = (
        next(x for x in loaded.predict(question=q, image=own) if x["answer"] == "blue")
        for q in (COLOUR, "What is it?")
    )
    lost = 100 * (whole["probability"] - without["probability"])
    assert dict(words.words)["colour"] == pytest.approx(lost, abs=0.01)


@pytest.mark.parametrize(
    ("first", "second", "unsure"), [(0.9, 0.1, False), (0.55, 0.45, True), (0.4, 0.1, True)]
)
def test_explain_says_when_the_model_is_unsure(first, second, unsure):
    ranked = [{"answer": "a", "probability": first}, {"answer": "b", "probability": second}]
    opening = _explain._opening(_explain.Query(question=COLOUR), ranked, None, False)
    assert ("unsure" in " ".join(opening.text)) == unsure


def test_every_page_fits_a_wide_and_a_narrow_browser(run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no chromium is on the PATH")
    train.audit(VQA, run, tmp_path / "audit.html", verbose=False)
    train.explain(VQA, run, tmp_path / "why.html", question=COLOUR + "?" * 80, image="1.png")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        for path in (run / "report.html", tmp_path / "audit.html", tmp_path / "why.html"):
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                page.goto(path.as_uri())
                for summary in page.locator("summary").all():
                    summary.click()
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                widths = page.evaluate("[...document.images].map(x => x.naturalWidth && x.width)")
                assert len(widths) > 4
                assert min(widths) > 20
                assert page.locator("p").first.bounding_box()["y"] < 400
