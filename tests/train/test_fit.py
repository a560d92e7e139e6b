import dataclasses
import json
import shutil
import signal
from typing import ClassVar

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from tensorboardX.proto.event_pb2 import Event

from cvljax import train
from cvljax.data._tfds.tfrecord import TFRecords
from cvljax.train import Data, InputError, Output, Task
from cvljax.train._batches import Layout, training_batches
from tests.helpers import close
from tests.runs import fit, log, snapshot, weights
from tests.toy import Stoppable, Toy


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    return run, fit(Toy(), run)


def test_the_run_folder(unbroken):
    run, result = unbroken
    names = {
        ".lock",
        "config.json",
        "data.json",
        "metrics.jsonl",
        "checkpoints",
        "report.html",
        "result.json",
        "tensorboard",
    }
    assert {path.name for path in run.iterdir()} == names
    assert result == json.loads((run / "result.json").read_text())
    expected = {"format": 1, "task": "Toy", "method": "noisy", "seed": 0, "steps": 12}
    assert expected.items() <= result.items()
    losses = [row["loss"] for row in log(run) if row["split"] == "val"]
    assert result["metrics"]["val"]["loss"] == min(losses) < losses[0]
    assert log(run)[0]["seen"] == 16, "the task's state is carried: the mean of 8, 16 and 24"


def test_evaluate_repeats_the_result_and_writes_nothing(unbroken):
    run, result = unbroken
    before = snapshot(run)
    assert train.evaluate(Toy, run, devices=1) == result
    assert fit(Toy(), run) == result
    assert snapshot(run) == before


def test_an_extended_run_ends_exactly_as_an_unbroken_one(unbroken, tmp_path):
    # Step 5 is in the middle of an epoch, a logging window and a validation period.
    assert fit(Toy(steps=5), tmp_path)["steps"] == 5
    assert fit(Toy(), tmp_path) == unbroken[1]
    assert log(tmp_path) == log(unbroken[0])
    chex.assert_trees_all_equal(weights(Toy, tmp_path), weights(Toy, unbroken[0]))


def test_a_killed_run_ends_exactly_as_an_unbroken_one(unbroken, tmp_path):
    run = shutil.copytree(unbroken[0], tmp_path / "moved")
    shutil.rmtree(run / "checkpoints" / "12")
    (run / "result.json").unlink()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    assert fit(Toy(), run) == unbroken[1]
    assert log(run) == log(unbroken[0])


def test_tensorboard_has_each_row_once_after_a_resume(tmp_path):
    fit(Toy(steps=5), tmp_path)
    fit(Toy(), tmp_path)
    (path,) = (tmp_path / "tensorboard").iterdir()
    records = TFRecords([path])
    events = [Event.FromString(records[index]) for index in range(1, len(records))]
    for event, row in zip(events, log(tmp_path), strict=True):
        values = {value.tag: value.simple_value for value in event.summary.value}
        close([event.step, values[f"{row['split']}/loss"]], [row["step"], row["loss"]])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run(unbroken, tmp_path, monkeypatch, number):
    handler = signal.getsignal(number)
    monkeypatch.setenv("TOY_SIGNAL", str(int(number)))
    with pytest.raises(train.Interrupted) as stop:
        fit(Stoppable(), tmp_path, checkpoint_every=1000)
    assert stop.value.signal_number == number
    assert signal.getsignal(number) == handler
    assert [0 < int(path.name) < 12 for path in (tmp_path / "checkpoints").iterdir()] == [True]
    monkeypatch.delenv("TOY_SIGNAL")
    assert fit(Stoppable(), tmp_path)["metrics"] == unbroken[1]["metrics"]
    assert log(tmp_path) == log(unbroken[0])


@pytest.mark.four_devices
def test_other_devices_change_nothing_but_rounding(unbroken, tmp_path):
    fit(Toy(steps=5), tmp_path, devices=4)
    result = fit(Toy(), tmp_path, devices=2)
    close(result["metrics"], unbroken[1]["metrics"], atol=1e-5)
    close(weights(Toy, tmp_path), weights(Toy, unbroken[0]), atol=1e-5)
    close(result["metrics"]["test"]["target"], Toy().load(None, None).splits["test"]["y"].mean())


class Scalar(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Square(Task):
    learning_rate: float = 0.1
    batch_size: int = 10

    def load(self, path, info):
        return Data({name: {"x": np.arange(10.0)} for name in ("train", "val", "test")})

    def build(self, info, rngs):
        return Scalar()

    def loss(self, model, batch, step):
        return Output(model.w[...] ** 2 + 0 * batch["x"])


def test_the_optimisers_state_survives_a_resume(tmp_path):
    fit(Square(steps=3), tmp_path)
    fit(Square(steps=6), tmp_path)
    close(weights(Square, tmp_path)["w"], 0.41424, atol=1e-5)


@pytest.mark.four_devices
def test_a_batch_that_does_not_divide_among_the_devices(tmp_path):
    class Linear(Square):
        @chex.assert_max_traces(n=2)  # Once to train, once to evaluate.
        def loss(self, model, batch, step):
            return Output(model.w[...] * batch["x"])

    fit(Linear(steps=3), tmp_path, devices=4, log_every=1)
    close([log(tmp_path)[0][name] for name in ("loss", "gradient_norm")], [4.5, 4.5])


def test_more_steps_keep_the_original_schedule(tmp_path):
    class Decaying(Square):
        def optimizer(self):
            return optax.sgd(optax.linear_schedule(0.25, 0.0, self.steps))

    fit(Decaying(steps=1), tmp_path)
    fit(Decaying(steps=4), tmp_path)
    close(weights(Decaying, tmp_path)["w"], 0.5)


@pytest.mark.parametrize("test_scores", [[45, 41, 48], [99, 41, 0]])
def test_validation_alone_chooses_the_checkpoint(tmp_path, test_scores):
    class Scripted(Square):
        select: ClassVar = "accuracy"
        maximize: ClassVar = True

        def load(self, path, info):
            scores = {"train": [0, 0, 0], "val": [60, 62, 61], "test": test_scores}
            return Data({name: {"by_epoch": np.float32([row])} for name, row in scores.items()})

        def optimizer(self):
            return optax.sgd(1.0)

        def loss(self, model, batch, step):
            accuracy = batch["by_epoch"][:, model.w[...].astype(int) - 2]
            return Output(0 * accuracy - model.w[...], {"accuracy": accuracy})

    result = fit(Scripted(steps=3, eval_every=1), tmp_path)
    assert (result["selected_step"], result["metrics"]["test"]["accuracy"]) == (2, 41)
    last = fit(Scripted(steps=3, eval_every=1, choose_weights="last"), tmp_path / "last")
    assert (last["selected_step"], last["metrics"]["test"]["accuracy"]) == (3, test_scores[2])
    assert "the last weights" in (tmp_path / "last/report.html").read_text("utf-8")


def test_divergence_is_reported_and_never_saved(tmp_path):
    class Exploding(Square):
        def loss(self, model, batch, step):
            return Output(super().loss(model, batch, step).loss / (step.number != 2))

    with pytest.raises(train.Diverged, match=r"step 3.*last good checkpoint is \S*checkpoints.2\."):
        fit(Exploding(), tmp_path, checkpoint_every=1)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["1", "2"]


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (Toy(learning_rate=0.2), {}, "learning_rate was 0.1, and is now 0.2"),
        (Toy(method="clean"), {}, "method was noisy"),
        (Toy(), {"seed": 1}, "seed was 0"),
        (Toy(steps=3), {}, "may only grow"),
        (Square(), {}, "holds a run of Toy"),
        (Toy(), {"devices": 99}, "99 devices"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_lost(unbroken, task, options, message):
    before = snapshot(unbroken[0])
    with pytest.raises(InputError, match=message):
        fit(task, unbroken[0], **options)
    assert snapshot(unbroken[0]) == before


def test_data_may_move_but_not_change(unbroken, tmp_path):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    (tmp_path / "slope.txt").write_text("2")
    assert fit(Toy(), run, data=tmp_path) == unbroken[1]
    (tmp_path / "slope.txt").write_text("3")
    with pytest.raises(InputError, match="other data"):
        fit(Toy(), run, data=tmp_path)


def test_a_strangers_files_are_not_overwritten(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(InputError, match="overwrite"):
        fit(Toy(), tmp_path)


def test_a_damaged_checkpoint_and_a_newer_format_are_named(unbroken, tmp_path):
    run = shutil.copytree(unbroken[0], tmp_path / "run")
    for path in snapshot(run / "checkpoints" / "12"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"checkpoints.12 is damaged"):
        train.evaluate(Toy, run)
    (run / "config.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade cvljax"):
        train.evaluate(Toy, run)


def test_each_epoch_is_a_new_order_of_all_examples():
    batches = training_batches(np.arange(10), Layout(4), seed=0)
    first, second = np.concatenate([next(batches).examples for _ in range(5)]).reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10))
    assert list(first) != list(second)


def test_presets():
    assert Toy.from_preset() == Toy()
    assert Toy.from_preset("quick", method="clean", steps=7) == Toy(
        method="clean", steps=7, learning_rate=0.5
    )
    with pytest.raises(InputError, match="quick, cpu, paper"):
        Toy.from_preset("fast")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(Toy):
    def build(self, info, rngs):
        return nnx.RNN(nnx.GRUCell(1, 1, rngs=rngs))

    def loss(self, model, batch, step):
        return Output((model(batch["x"][..., None])[:, -1, 0] - batch["y"]) ** 2)


@pytest.mark.wide
@pytest.mark.four_devices
def test_a_stock_rnn_trains_alike_on_one_device_and_three(tmp_path):
    one, three = (train.fit(Recurrent(), tmp_path / str(n), devices=n) for n in (1, 3))
    close(three["metrics"], one["metrics"])
    with pytest.raises(InputError, match="a run of Recurrent, not of Toy"):
        train.fit(Toy(), tmp_path / "1")


def test_settings_without_the_dataclass_decorator_are_refused():
    class Forgetful(Toy):
        steps: int = 7

    with pytest.raises(InputError, match="needs @dataclasses"):
        Forgetful()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspected(Toy):
    def load(self, path, info):
        return dataclasses.replace(super().load(path, info), assessed={"test": 3})

    def evaluate(self, model, batch, step):
        sizes = train.Histogram(jnp.abs(10 * batch["y"]).astype(int), 20, batch["y"] > -1)
        return Output(jnp.zeros(len(batch["y"])), {"size": sizes})

    def assess(self, model, batch, step):
        return {"first": batch["y"]}

    def pictures(self, model, splits):
        return {"<b>": np.zeros((2, 3, 3), np.uint8)}

    def review(self, rows):
        return [f"<i>From step {rows[0]['step']}"]


@pytest.mark.four_devices
def test_deciles_final_metrics_pictures_and_warnings(tmp_path, capsys):
    result = fit(Inspected(), tmp_path, devices=4, verbose=True)
    y = Toy().load(None, None).splits["test"]["y"]
    sizes = np.minimum(np.abs(10 * y[y > -1]).astype(int), 20)
    found = result["metrics"]["test"]
    expected = np.quantile(sizes, [0.1, 0.5, 0.9], method="inverted_cdf")
    close([found[f"size_{name}"] for name in ("p10", "median", "p90")], expected)
    close(found["first"], y[:3].mean())
    assert "first" not in result["metrics"]["val"]
    assert capsys.readouterr().err.count("<i>From step 3") == 1
    page = (tmp_path / "report.html").read_text()
    assert "&lt;i&gt;From step 3" in page
    assert "&lt;b&gt;: noisy, seed 0" in page
