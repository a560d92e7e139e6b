import csv
import io
import json

import pytest

from cvljax._io.terminal import say
from cvljax.cli import main
from cvljax.report._export import to_csv
from tests.samples import SAMPLES

RISKY = ["=1+1", "+A1", "-A1", "@SUM(A1)", " \t=1"]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_text_stays_text_and_numbers_stay_numbers(separator):
    plain = ['a,b\t"c"\nd', "caf\xe9"]
    text = to_csv([{"=name": each, "score": -1.5} for each in RISKY + plain], separator)
    assert text.startswith("\ufeff")
    stream = io.StringIO(text[1:], newline="")
    header, *rows = csv.reader(stream, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["'=name", "score"]
    assert rows == [[each, -1.5] for each in [*(f"'{each}" for each in RISKY), *plain]]


def test_text_cannot_command_the_terminal(capsys):
    say("a\x1b[2Jb [red]c \udcff")
    assert capsys.readouterr().err == "a\\x1b[2Jb [red]c \\udcff\n"


@pytest.mark.wide
def test_classes_and_file_names_from_training_to_a_table_and_a_page(tmp_path):
    root, run = SAMPLES["class_folders"].make(tmp_path / "<b>data"), str(tmp_path / "run")
    for name in ("dog", "cat", "bird"):
        (root / name).rename(root / f"=<b>{name}")
    flags = ["--preset", "quick", "--steps", "2", "--image-size", "16", "--devices", "1"]
    assert main(["train", "image", "--data", str(root), "--out", run, *flags]) == 0
    image = str((root / "=<b>dog" / "0.png").rename(tmp_path / "<b>.png"))
    for ending in ("csv", "json"):
        assert main(["predict", run, "--image", image, "--out", f"{run}/out.{ending}"]) == 0
    assert main(["explain", run, "--image", image, "--out", f"{run}/why.html"]) == 0
    label = json.loads((tmp_path / "run" / "out.json").read_text())[0]["label"]
    assert f'"\'{label}"' in (tmp_path / "run" / "out.csv").read_text("utf-8")
    for name in ("report.html", "why.html"):
        page = (tmp_path / "run" / name).read_text("utf-8")
        assert "&lt;b&gt;" in page
        assert "<b>" not in page
