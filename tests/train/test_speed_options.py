"""Accumulation, precision, donation, prefetching, the profiler and the compilation cache."""

import dataclasses
import gzip
import threading

import jax
import numpy as np
import pytest
from flax import nnx

from cvljax.train import InputError
from cvljax.train._batches import Layout, evaluation_batches, load, make_batch, training_batches
from cvljax.train._precision import use_bfloat16
from cvljax.train._steps import Stepper, make_mesh
from tests.helpers import close
from tests.runs import finish, fit, log, snapshot, start
from tests.toy import Toy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plain(Toy):
    """Without batch statistics, which belong to each part of an accumulated batch."""

    batch_size: int = 18

    def build(self, info, rngs):
        return nnx.Sequential(nnx.Linear(2, 1, rngs=rngs), lambda x: x[:, 0])


def arguments(task, devices=1):
    data = load(task, None)
    stepper = Stepper(task, data.info, make_mesh(devices))
    batch = make_batch(data.splits["train"], np.arange(task.batch_size), stepper.layout)
    return stepper, (stepper.initial_state(0), stepper.key(0, "training"), batch)


@pytest.mark.four_devices
def test_parts_of_a_batch_give_the_gradient_of_the_whole():
    sizes = []

    class Measured(Plain):
        def loss(self, model, batch, step):
            sizes.append(len(batch["x"]))
            return super().loss(model, batch, step)

    found = []
    for parts, devices in ((1, 1), (3, 1), (3, 4)):
        stepper, given = arguments(Measured(accumulate=parts), devices)
        grads, totals, *_ = jax.jit(stepper.gradients)(*given)
        found.append((grads, totals["loss"], totals["target"]))
    assert sizes == [18, 6, 2]
    close(found[1], found[0], atol=1e-5)
    close(found[2], found[0], atol=1e-5)
    with pytest.raises(InputError, match="accumulate must divide"):
        Plain(accumulate=4)


def test_bfloat16_multiplies_in_that_type_and_keeps_float32_weights():
    stepper, given = arguments(Plain(precision="bfloat16"))
    text = jax.jit(stepper.gradients).lower(*given).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 2
    assert all("f32" not in line for line in products)
    state, _ = stepper.update(*given)
    assert {leaf.dtype for leaf in jax.tree.leaves(state.weights)} == {np.dtype("float32")}


def test_bfloat16_keeps_a_layers_own_product():
    def doubled(left, right, *args, **options):
        assert left.dtype == right.dtype == "bfloat16"
        return 2 * jax.lax.dot_general(left, right, *args, **options)

    layer = nnx.Linear(
        2, 1, kernel_init=nnx.initializers.ones, dot_general=doubled, rngs=nnx.Rngs(0)
    )
    use_bfloat16(nnx.Sequential(layer))
    close(layer(np.array([1, 3], "float32")), [8])


def test_a_step_reuses_the_memory_of_the_state():
    stepper, (state, *rest) = arguments(Toy())
    stepper.update(state, *rest)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((state.weights, state.optimizer)))


def test_batches_reach_the_devices_before_they_are_asked_for():
    placed = threading.Semaphore(0)
    batches = training_batches(np.arange(10), Layout(4), 0, lambda batch: placed.release() or batch)
    next(batches)
    assert all(placed.acquire(timeout=60) for _ in range(4))
    batches.close()


@pytest.mark.parametrize("size", [1, 5, 8, 30])
@pytest.mark.parametrize(("devices", "processes"), [(1, 1), (4, 1), (6, 2), (3, 3)])
def test_evaluation_meets_each_example_once(size, devices, processes):
    seen = [
        batch.examples[batch.where]
        for process in range(processes)
        for batch in evaluation_batches(
            np.arange(23), 23, Layout(size, devices, 1, process, processes)
        )
    ]
    assert sorted(np.concatenate(seen)) == list(range(23))


def test_a_trace_is_written_and_no_step_compiles(tmp_path, compilations_by_step):
    fit(Toy(), tmp_path, profile=True)
    (trace,) = (tmp_path / "profile").rglob("perfetto_trace.json.gz")
    assert b"_next_state" in gzip.decompress(trace.read_bytes())
    assert len(set(compilations_by_step[:4])) == len(set(compilations_by_step[4:])) == 1


@pytest.mark.slow
def test_the_command_keeps_its_compilations_and_survives_half_written_ones(tmp_path):
    def run(name):
        own = {"CVLJAX_CACHE": tmp_path / "cache", "JAX_DEBUG_LOG_MODULES": "jax._src.compiler"}
        status, output = finish(start("tests.toy:Toy", tmp_path / name, **own))
        assert status == 0, output
        return "cache hit for 'jit__next_state'" in output

    assert (run("first"), run("second")) == (False, True)
    for path, content in snapshot(tmp_path / "cache" / "compiled").items():
        path.write_bytes(content[: len(content) // 2])
    assert not run("third")
    assert log(tmp_path / "first") == log(tmp_path / "second") == log(tmp_path / "third")
