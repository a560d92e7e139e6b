import dataclasses
import json
import re
import statistics
import subprocess
from pathlib import Path

import pytest
from tyro._docstrings import get_field_docstring

from cvljax.cli import _flags, main
from cvljax.tasks import TASKS

ROOT = Path(__file__).parent.parent
TOY = "tests.toy:Toy"
OPTIONS = (
    _flags.Train,
    _flags.Compare,
    _flags.Evaluate,
    _flags.Predict,
    _flags.Explain,
    _flags.Audit,
)


def read(path):
    return json.loads(path.read_text())


def test_train_and_evaluate_a_task_of_ones_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", TOY, "--preset", "quick", "--method=clean", "--batch-size", "4"]) == 0
    run = tmp_path / "runs" / "Toy-generated-quick-clean-seed0"
    settings = read(run / "config.json")["settings"]
    assert (settings["steps"], settings["learning_rate"], settings["batch_size"]) == (4, 0.5, 4)
    assert "report.html" in capsys.readouterr().out
    assert main(["evaluate", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == read(run / "result.json")


@pytest.mark.wide
def test_compare_reports_mean_and_spread(tmp_path, capsys):
    assert main(["compare", TOY, "--preset", "quick", "--seeds", "2", "--out", str(tmp_path)]) == 0
    printed, page = capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")
    for method in ("noisy", "clean"):
        results = [read(tmp_path / f"{method}-seed{seed}" / "result.json") for seed in (0, 1)]
        losses = [result["metrics"]["test"]["loss"] for result in results]
        figure = read(tmp_path / "comparison.json")["methods"][method]["metrics"]["test"]["loss"]
        mean, std = statistics.mean(losses), statistics.stdev(losses)
        assert figure == {"mean": pytest.approx(mean), "std": pytest.approx(std), "values": losses}
        assert std > 0
        shown = f"{mean:.3f} ± {std:.3f}"
        assert shown in printed
        assert shown in page
    assert read(tmp_path / "clean-seed0" / "config.json")["settings"]["learning_rate"] == 0.5


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train vqaa", "There is no task 'vqaa'"),
        ("train absent:Task", "cannot be imported"),
        ("train json:loads", "no subclass of cvljax.train.Task"),
        ("train vqa --method dense", "discount, erm, counterfactual"),
        ("train vqa --preset slow", "no preset 'slow'"),
        ("train vqa --steps 0", "steps must be positive"),
        ("train vqa --dropout 1", "dropout must be in"),
        ("train vqa --batch-size 4 --accumulate 4", "takes partners from the batch"),
        ("train vqa --devices 0", "devices must be positive"),
        ("train vqa --data absent", "absent does not exist"),
        ("train vqa --data .", "has no usable file"),
        ("train semisup-vae --data .", "has no train-images-idx3-ubyte"),
        ("compare vqa --method erm", "--methods"),
        ("compare vqa --methods erm erm", "different methods"),
        ("train vqa --blind", "Pass --method erm"),
        ("train bit-vae --where a=b", "bit-vae reads no table"),
        ("compare semisup-vae --natural=more.csv", "cannot score a further file"),
        ("evaluate .", "not a run folder"),
        ("predict . --question why", "not a run folder"),
        ("split . --out ../sides", "has no usable file"),
    ],
)
def test_bad_input_ends_with_status_2(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def help_of(capsys, *command):
    with pytest.raises(SystemExit) as stop:
        main([*command, "--help"])
    assert stop.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(("name", "kind"), TASKS.items())
def test_help_explains_each_task_method_and_flag(capsys, name, kind):
    assert re.search(rf"(?m)^  {name} +\w.{{20}}", help_of(capsys, "train"))
    printed = help_of(capsys, "train", name)
    for method in kind.methods:
        assert re.search(rf"(?m)^ *{method} +\S.{{15}}", printed), method
    for options in (kind, *kind.queries.values(), *OPTIONS):
        for field in dataclasses.fields(options):
            assert get_field_docstring(options, field.name, ()), (options, field.name)
    assert "--learning-rate" in printed


@pytest.mark.wide
def test_the_built_wheel_runs_elsewhere_on_virtual_devices(installed, tmp_path, monkeypatch):
    assert (installed / "cvljax" / "py.typed").exists()
    (tmp_path / "mine.py").write_text((ROOT / "tests" / "toy.py").read_text())
    monkeypatch.setenv("PYTHONPATH", str(installed))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [installed / "bin" / "cvljax", "train", "mine:Toy", "--devices=2", "--out=run"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert "<table>" in (tmp_path / "run" / "report.html").read_text("utf-8")
