"""A task's settings: their flags, their types, and what a stored run keeps of them."""

import dataclasses
import inspect
import json
import math
from pathlib import Path
from typing import ClassVar, Literal

import pytest

from cvljax import counterfactual as cf
from cvljax import train
from cvljax._io.run_folder import RunFolder
from cvljax.cli import main
from cvljax.tasks import EQA, TASKS, VQA, BitVectorVAE, Parse
from cvljax.tasks._data_settings import TableSettings
from cvljax.tasks.eqa import _task as eqa_task
from cvljax.tasks.latent import _latent
from cvljax.tasks.text import _parse
from cvljax.tasks.vqa import _methods as vqa_methods
from cvljax.train._batches import load
from cvljax.train._config import keep_older, open_run, stored_task
from tests.runs import parsed
from tests.samples import SAMPLES
from tests.toy import Toy

OWN = "tests.test_settings:Own"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Own(TableSettings, Toy):
    presets: ClassVar = {"quick": {"steps": 4, "width": 1, "eval_every": 2}}

    width: int = 3
    files: tuple[Path, ...] = ()
    limits: tuple[float, ...] = (1.0, math.inf)
    norm: Literal["one", "inf"] = "inf"
    words: str = dataclasses.field(default="new", metadata={"absent": "old"})


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(task, folder="run", without=(), **changes):
    """A run that has just begun, by a release that lacked some settings or entries."""
    run = RunFolder(Path(folder))
    run.path.mkdir(parents=True)
    open_run(run, task, 0, load(Toy(), None))
    config = run.config()
    config["settings"] = {k: v for k, v in config["settings"].items() if k not in without}
    run.write("config", {k: v for k, v in (config | changes).items() if v is not None})
    return run


@pytest.mark.parametrize(
    ("command", "ignored"),
    [
        ("train vqa --method erm --strength=2 --search_steps 1", ["search-steps", "strength"]),
        ("train vqa --strength 2 --partners 1 --hidden 8 --preset quick", []),
        ("train vqa --method mixup --prior 1 --mix encoding --clip 2", ["clip"]),
        ("compare vqa --methods erm lmh --strength 2 --entropy-weight 1", ["entropy-weight"]),
        ("compare vqa --entropy-weight 1", []),
        ("train image --search-rate 1", ["search-rate"]),
        ("train bit-vae --k 2 --summed 2", ["summed"]),
        ("train signal-game --method st-gumbel --temperature-decay 1 --k 2", ["k"]),
        ("train tree-nli --method argmax --no-frozen-scorer --reach 2", ["frozen-scorer"]),
        ("train parse --method crf --solver-steps 2", ["solver-steps"]),
    ],
)
def test_a_flag_that_no_chosen_method_reads_gets_a_warning(command, ignored, capsys):
    parsed(command)
    warned = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert warned == [f"--{flag}" for flag in ignored]


@pytest.mark.parametrize(
    ("kind", "table"),
    [
        (VQA, vqa_methods.METHODS),
        (EQA, eqa_task.METHODS),
        (BitVectorVAE, _latent.METHODS),
        (Parse, _parse.METHODS),
    ],
)
def test_a_setting_that_gets_the_warning_changes_no_objective(kind, table):
    optional = {name for method in table.values() for name in method.settings}
    numbers = {"strength": 0.3, "search_rate": 0.3, "search_steps": 3, "eps": 0.3}
    values = {**numbers, "rivals_by": "answer_type", "normalize_weights": True}
    for name, method in table.items():
        task = kind(method=name)
        for setting in optional - set(method.settings) - {"mix", "intervene_on"}:
            value = values.get(setting) or 2 * getattr(task, setting)
            other = dataclasses.replace(task, **{setting: value})
            assert method.make(other) == method.make(task), (name, setting)


def test_a_second_where_adds_to_the_first():
    (task,) = parsed(f"train {OWN} --where a=1 b=2 --width 5 --where=c=3")
    assert (task.where, task.width) == (("a=1", "b=2", "c=3"), 5)


def test_a_command_resumes_a_run_whose_defaults_were_others(capsys):
    store(Own(width=7, method="clean", steps=2000), without=["words"], chosen=[])
    assert parsed(f"train {OWN} --out run") == [
        Own(width=7, method="clean", steps=2000, words="old")
    ]
    assert "method = clean, width = 7, words = old, steps = 2000" in capsys.readouterr().err
    assert parsed(f"train {OWN} --out run --steps 3000")[0].steps == 3000


@pytest.mark.parametrize("method", ["mixup", "erm"])
def test_a_released_run_keeps_its_mixup_and_says_so_if_that_matters(method, capsys):
    store(EQA(method=method, prior=0.1), without=["keep_larger"])
    (task,) = parsed(f"train eqa --method {method} --prior 0.1 --out run")
    assert task.objective() == (cf.Mixup(keep_larger=False) if method == "mixup" else cf.ERM())
    assert ("keep_larger = False" in capsys.readouterr().err) == (method == "mixup")


def test_a_run_that_does_not_say_what_it_chose_keeps_its_numbers():
    store(Own(width=7), without=["words"], chosen=None)
    assert parsed(f"train {OWN} --out run") == [Own(width=7, words="old")]


@pytest.mark.parametrize(
    ("first", "again", "entries", "message"),
    [
        ("--method erm --blind", "--method erm", {}, "blind was True"),
        ("--method erm --blind", "--method erm", {"chosen": None}, "blind was True"),
        ("--method erm", "", {}, "method was erm"),
        ("--method erm", "", {"chosen": None}, "method was erm"),
        ("--fraction 0.5", "", {}, "fraction was 0.5"),
        ("--steps 9999", "", {}, "steps was 9999"),
    ],
)
def test_a_command_without_a_flag_does_not_get_the_run_that_had_it(
    first, again, entries, message, capsys
):
    store(*parsed(f"train vqa {first}"), **entries)
    assert main(f"train vqa --out run {again}".split()) == 2
    assert message in capsys.readouterr().err


def test_compare_resumes_each_method_with_its_own_settings():
    store(Own(width=7, method="clean"), "all/clean-seed1", chosen=["method"])
    assert [task.width for task in parsed(f"compare {OWN} --out all")] == [3, 7]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--width 3", "width was 7, and is now 3"),
        ("--words new", "words was old, and is now new"),
        ("--steps 5", "may only grow"),
        ("--preset quick", "eval_every was"),
    ],
)
def test_what_a_command_gives_is_never_replaced(flags, message, capsys):
    store(Own(width=7), without=["words"])
    assert main(f"train {OWN} --out run {flags}".split()) == 2
    assert message in capsys.readouterr().err


def test_a_quick_run_is_not_taken_for_one_of_the_default_preset(capsys):
    store(Own.from_preset("quick"))
    assert main(f"train {OWN} --out run".split()) == 2
    assert "width was 1, and is now 3" in capsys.readouterr().err


def test_python_keeps_the_value_of_a_setting_that_the_run_predates():
    old, new = store(Own(), "old", without=["words"]), store(Own(), "new")
    assert stored_task(Own, old).words == keep_older(Own(), [old], False).words == "old"
    assert keep_older(Own(), [new], False).words == "new"
    assert keep_older(Own(words="other"), [old], False).words == "other"
    # A resume writes the value down, and the next must still take it.
    open_run(old, Own(words="old"), 0, load(Toy(), None))
    assert keep_older(Own(), [old], False).words == "old"


@pytest.mark.parametrize("task", [Own(), *(kind.from_preset("paper") for kind in TASKS.values())])
def test_config_is_strict_json_and_gives_the_task_back(task):
    run = store(task)
    json.loads((run.path / "config.json").read_text(), parse_constant=pytest.fail)
    assert stored_task(type(task), run) == task


def test_text_serves_as_a_path_and_a_list_as_a_tuple(tmp_path):
    task = Own(files=["a", Path("~/b")], where="x=y", limits=[2.0])
    assert task == Own(files=(Path("a"), Path.home() / "b"), where=("x=y",), limits=(2.0,))
    assert stored_task(Own, store(task)).files[0] == tmp_path.resolve() / "a"
    assert stored_task(Own, RunFolder(Path("run")), files="c").files == (Path("c"),)
    SAMPLES["vqa_features"].make(tmp_path / "data")
    Path("vectors.txt").write_text("what 0.5 0.25\nis 1.5 2.5\n")
    assert VQA(glove="vectors.txt").load("data", None).info["embedding"] == 2


@pytest.mark.parametrize("kind", TASKS.values())
def test_every_task_loads_from_text(kind):
    Path("empty").mkdir()
    with pytest.raises(train.InputError, match="empty"):
        kind().load("empty", None)


@pytest.mark.parametrize("kind", TASKS.values())
def test_the_order_of_a_tasks_bases_cannot_matter(kind):
    """They hold fields alone, and no two hold the same one."""
    bases = kind.__mro__[1 : kind.__mro__.index(train.Task)]
    names = [name for base in (*bases, train.Task) for name in inspect.get_annotations(base)]
    assert len(names) == len(set(names))
    for base in bases:
        own = {name for name in vars(base) if not name.startswith(("__", "_abc"))}
        assert own - {"name"} == set(inspect.get_annotations(base))
        assert "__post_init__" not in vars(base)
    assert {name for each in kind.method_settings.values() for name in each} <= set(vars(kind()))


@pytest.mark.parametrize("stored", ["genre", "year"])
def test_train_prints_the_tables_that_it_was_asked_for(stored, monkeypatch, capsys):
    def result(column):
        tables = {f"Accuracy by {column}, in percent": [{"value": f"some-{column}"}]}
        run = {"task": "vqa", "method": "erm", "seed": 0, "steps": 1}
        return {**run, "metrics": {}, "tables": tables}

    monkeypatch.setattr(train, "fit", lambda *args, **options: result(stored))
    monkeypatch.setattr(train, "evaluate", lambda *args, **options: result("genre"))
    assert main(["train", "vqa", "--group-by", "genre"]) == 0
    assert "some-genre" in capsys.readouterr().out


def test_other_data_is_blamed_on_the_flag_that_was_left_out():
    run, other = store(Own(where=("lang=en",))), load(Toy(), None)
    with pytest.raises(train.InputError, match=r"where was \['lang=en'\], and is now None"):
        open_run(run, Own(), 0, dataclasses.replace(other, fingerprint="other"))
