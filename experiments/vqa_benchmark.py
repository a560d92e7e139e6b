"""What each VQA method's training step costs, in ordinary steps."""

import functools
from concurrent import futures
from typing import Any

import jax
import numpy as np

from cvljax.tasks import VQA
from cvljax.train._batches import Layout, load, make_batch
from cvljax.train._steps import Stepper, make_mesh
from experiments._results import save
from experiments._timing import race

# Every step of +P and +C is a reweighted one here. By default only every other one is.
PLUS_C = {"method": "counterfactual", "ordinary_steps": 0}
ROWS: dict[str, dict[str, Any]] = {
    **{method: {"method": method} for method in VQA.methods},
    "posterior": {"method": "posterior", "ordinary_steps": 0},
    "counterfactual": PLUS_C,
    "counterfactual-tuned": {**PLUS_C, "method": "counterfactual-tuned"},
    "counterfactual, mixed after the GRU": {**PLUS_C, "mix": "encoding"},
    "counterfactual, images alone": {**PLUS_C, "intervene_on": "image"},
}


def real_shapes(size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Random examples shaped like VQA-CP v2's, and their `Data.info`."""
    rng, scores = np.random.default_rng(0), np.zeros((size, 10), np.float32)
    scores[:, 0] = 1
    examples = {
        "tokens": rng.integers(2, 16_000, (size, 14), np.int32),
        "answers": rng.integers(0, 3000, (size, 10), np.int32),
        "scores": scores,
        "rivals": rng.random((size, 3000), np.float32),
        "answer_type": np.zeros(size, np.int32),
        "regions": rng.standard_normal((size, 36, 2048), np.float32),
        "region_mask": np.ones((size, 36), bool),
    }
    sizes = {"words": [""] * 16_000, "answers": [""] * 3000}
    return examples, {"source": "bottom-up", "mean": [0] * 2048, "scale": [1] * 2048, **sizes}


def pretrained_shapes(size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same for SLAKE, as the pretrained preset encodes it."""
    rng, answers = np.random.default_rng(0), 160
    examples = real_shapes(size)[0] | {
        "tokens": np.ones((size, 24), np.int32),
        "word_features": rng.standard_normal((size, 24, 384), np.float32),
        "answers": rng.integers(0, answers, (size, 10), np.int32),
        "rivals": rng.random((size, answers), np.float32),
        "regions": rng.standard_normal((size, 17, 384), np.float32),
        "region_mask": np.ones((size, 17), bool),
    }
    moments = {"mean": [0] * 384, "scale": [1] * 384}
    info = {"source": "transformer", "words": [""] * 2, "answers": [""] * answers, **moments}
    return examples, info | {f"word_{name}": info[name] for name in ("source", *moments)}


def time_steps(preset: str, rows: dict[str, dict[str, Any]], rounds: int = 7) -> dict[str, float]:
    """The ms of a step with each row's settings."""
    base = VQA.from_preset(preset)
    data = load(VQA(method="rival", examples=512), None)
    batch, info = (
        make_batch(data.splits["train"], np.arange(base.batch_size), Layout(base.batch_size)),
        data.info,
    )
    if shapes := {"paper": real_shapes, "pretrained": pretrained_shapes}.get(preset):
        examples, info = shapes(base.batch_size)
        batch = batch._replace(examples=examples)
    batch = jax.device_put(batch)

    def prepare(settings: dict[str, Any]) -> Any:
        stepper = Stepper(VQA.from_preset(preset, **settings), info, make_mesh(1))
        arguments = stepper.initial_state(0), stepper.key(0, "training"), batch
        return functools.partial(
            jax.jit(stepper._next_state).lower(*arguments).compile(), *arguments
        )

    with futures.ThreadPoolExecutor() as pool:
        steps = dict(zip(rows, pool.map(prepare, rows.values()), strict=True))
    return race(steps, rounds)


def main(preset: str = "cpu", rounds: int = 7) -> None:
    """The data has VQA-CP v2's shapes with paper, SLAKE's with pretrained, or else the scenes'."""
    times = time_steps(preset, ROWS, rounds)
    rows = {name: {"ms": ms, "ordinary steps": ms / times["erm"]} for name, ms in times.items()}
    for name, row in rows.items():
        print(f"{name:40}{row['ms']:10.2f} ms{row['ordinary steps']:8.2f}")
    save(f"vqa-benchmark-{preset}", {"rows": rows})


if __name__ == "__main__":
    # `make gpu-check` imports this module, where tyro may be absent.
    import tyro

    tyro.cli(main, description=__doc__)
