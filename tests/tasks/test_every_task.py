"""What holds for each task and method."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import tyro

from cvljax import train
from cvljax.tasks import TASKS, SemisupVAE
from cvljax.train._batches import load, make_batch
from cvljax.train._steps import Stepper, leaf_name, make_mesh
from tests.helpers import close
from tests.runs import ROOT
from tests.samples import SAMPLES

pytestmark = pytest.mark.slow

# The first step is then the method's own, not an ordinary one.
AT_ONCE = {"ordinary_steps": 0, "search_steps": 2, "warm_steps": 0}
FILES = {
    "sentiment": "texts",
    "image": "class_folders",
    "tree-sentiment": "texts",
    "tree-nli": "pairs",
    "attention-nli": "pairs",
    "tree-dictionary": "definitions",
    "parse": "treebank",
    "eqa": "episodes",
}
CASES = [(name, {"method": method}) for name, kind in TASKS.items() for method in kind.methods]
CASES += [
    ("vqa", {"attention": "latent-region"}),
    ("sentiment", {"model": "tree-lstm", "method": "counterfactual"}),
]


def prepared(name, root, **settings):
    """The task at its smallest, and its data."""
    fields = {field.name for field in dataclasses.fields(TASKS[name])}
    settings = {**{k: v for k, v in AT_ONCE.items() if k in fields}, **settings}
    if name not in FILES:
        return TASKS[name].from_preset("quick", **settings), None
    sample = SAMPLES[FILES[name]]._replace(task=TASKS[name])
    if settings.get("method") == "parsed":
        settings["parses"] = sample.beside(root, "treebank")
        with (settings["parses"] / "trees.conllu").open("a") as file:
            file.write("1\ta\t_\t_\t_\t_\t2\tdet\t_\t_\n2\tdog\t_\t_\t_\t_\t0\troot\t_\t_\n")
    return sample.arguments(sample.make(root), **settings)


def first_step(task, data, devices):
    stepper = Stepper(task, data.info, make_mesh(devices))
    batch = make_batch(data.splits["train"], np.arange(task.batch_size), stepper.layout)
    if isinstance(task, SemisupVAE):
        # Blank images tie all ten classes, so the first device has by far the most support.
        batch.examples["unlabelled"][batch.places < 3] = 0
    state, key = stepper.initial_state(0, data.initial), stepper.key(0, "training")
    return jax.device_get(jax.jit(stepper.gradients)(state, key, batch))


@pytest.mark.four_devices
@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_one_device_and_four_take_the_same_first_step(name, settings, tmp_path):
    task, path = prepared(name, tmp_path / "data", batch_size=10, **settings)
    data = load(task, path)
    one, four = (first_step(task, data, devices) for devices in (1, 4))
    assert max(np.abs(g).max() for g in jax.tree.leaves(one[0])) > 1e-3
    close(four, one, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["vqa", "sentiment", "image", "eqa"])
def test_the_tuned_method_is_what_its_help_says(name):
    kind = TASKS[name]
    flags = kind.method_help["counterfactual-tuned"].removeprefix("counterfactual with ")
    said = tyro.cli(kind, args=[*flags.removesuffix(".").split(), "--method", "counterfactual"])
    # Settings that it does not read must not reach it.
    tuned = kind(method="counterfactual-tuned", window=3.0, clip=7.0)
    assert tuned.objective() == dataclasses.replace(said.objective(), unroll=True)
    assert tuned.init_state({}, None).posterior.window == said.window


def array_names(name, root):
    task, path = prepared(name, root)
    stepper = Stepper(task, load(task, path).info, make_mesh(1))
    state = jax.eval_shape(stepper._first_state, jax.random.key(0), {})
    return sorted(leaf_name(path) for path, _ in jax.tree_util.tree_leaves_with_path(state.weights))


STORED = json.loads((ROOT / "tests" / "fixtures" / "format-1-arrays.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_the_arrays_keep_the_names_that_checkpoints_of_format_1_have(name, tmp_path):
    assert array_names(name, tmp_path / "data") == STORED[name].split()


# Each task's relative error on a CPU, with a margin of about a half.
BFLOAT16 = {
    "sentiment": 0.002,
    "tree-nli": 0.002,
    "attention-nli": 0.05,
    "tree-sentiment": 0.003,
    "bit-vae": 0.004,
    "eqa": 0.02,
    "tree-dictionary": 0.02,
    "semisup-vae": 0.025,
    "parse": 0.03,
    "vqa": 0.035,
    "image": 0.13,
    "signal-game": 0.17,
}


@pytest.mark.parametrize("name", TASKS)
def test_bfloat16_changes_the_gradient_a_little(name, tmp_path):
    def gradient(precision):
        task, path = prepared(name, tmp_path / "data", precision=precision)
        leaves = jax.tree.leaves(first_step(task, load(task, path), 1)[0])
        assert all(leaf.dtype == np.float32 for leaf in leaves)
        return np.concatenate([leaf.ravel() for leaf in leaves])

    full, half = gradient("float32"), gradient("bfloat16")
    assert 1e-4 < np.linalg.norm(half - full) / np.linalg.norm(full) < BFLOAT16[name]


@pytest.mark.parametrize("name", TASKS)
def test_nothing_compiles_once_a_run_is_under_way(name, tmp_path, compilations_by_step):
    method = {"method": "counterfactual"} if "counterfactual" in TASKS[name].methods else {}
    more = {"ordinary_steps": 1} if method else {"warm_steps": 7} if name == SemisupVAE.name else {}
    task, path = prepared(name, tmp_path / "data", steps=13, eval_every=4, **method, **more)
    train.fit(task, tmp_path / "run", data=path, devices=1, log_every=3, verbose=False)
    # The first validation compiles its own step.
    assert len(set(compilations_by_step[:4])) == len(set(compilations_by_step[4:])) == 1
    assert len(compilations_by_step) == 13
