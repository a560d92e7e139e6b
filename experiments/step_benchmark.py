"""Whole training steps: the sparse sum against one sample, and against the dense sum.

The weights are random, and the scores are scaled until the support is that of a trained model.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import cvljax
from cvljax import train
from cvljax.nn._layers import MLP
from cvljax.tasks import SemisupVAE, SignalGame
from cvljax.tasks.latent._semisup_model import SemiSupervisedVAE
from cvljax.tasks.latent._signal_model import SignalPlayers
from cvljax.train._batches import Batch
from cvljax.train._steps import Stepper, make_mesh
from experiments._results import save
from experiments._timing import check_targets, race

METHODS = ("sparsemax", "sfe", "dense")
BATCH = 64


class WideVAE(SemisupVAE):
    """The unlabelled term alone, since the labelled one costs every method the same."""

    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> SemiSupervisedVAE:
        model = SemiSupervisedVAE(info["pixels"], hidden=1024, rngs=rngs)
        model.classifier = MLP([info["pixels"], 128, 10], rngs=rngs)
        return model

    def loss(self, model: SemiSupervisedVAE, batch: Any, step: train.Step) -> train.Output:
        found, state = self._unlabelled(model, *self._draw(batch["unlabelled"], step.keys, 1), step)
        return train.Output(found.loss, self._costs(found), state)


class DeepPlayers(SignalPlayers):
    """A receiver that puts the symbol and the candidates through an MLP."""

    def __init__(self, features: int, rngs: nnx.Rngs) -> None:
        super().__init__(features, embedding=64, rngs=rngs)
        self.think = MLP([64, 512, 512, 512, 64], rngs=rngs)

    def guess(self, embedded: jax.Array, symbol: jax.Array) -> jax.Array:
        thought = self.think(symbol @ self.meanings[...] + embedded.mean(0))
        return jax.nn.log_softmax(embedded @ thought)


class DeepGame(SignalGame):
    def build(self, info: dict[str, Any], rngs: nnx.Rngs) -> SignalPlayers:
        return DeepPlayers(info["features"], rngs)


@dataclasses.dataclass(frozen=True)
class Case:
    task: train.Task
    info: dict[str, Any]
    examples: dict[str, Any]
    seen: Any
    """What the encoder gets."""
    encoder: str
    last_layer: Callable[[Any], nnx.Linear]
    support: float


def cases() -> dict[str, Case]:
    rng = np.random.default_rng(0)
    # Black and white pixels are their own binarisation.
    pixels = 255 * rng.integers(0, 2, (BATCH, 784), np.uint8)
    digits = {"image": pixels, "label": rng.integers(0, 10, BATCH), "unlabelled": pixels}

    def vae(kind: type[SemisupVAE]) -> Case:
        task, last = kind.from_preset("paper", warm_steps=0), lambda mlp: mlp.layers[-1]
        return Case(task, {"pixels": 784}, digits, pixels / 255, "classifier", last, 1.03)

    def game(task: SignalGame, width: int, last: Callable[[Any], nnx.Linear]) -> Case:
        images = np.float32(rng.normal(size=(BATCH, 16, width)) / width**0.5)
        games = {"images": images, "target": np.zeros(BATCH, np.int32)}
        return Case(task, {"features": width}, games, images[:, 0], "sender", last, 3.13)

    return {
        "VAE, wide decoder": vae(WideVAE),
        "VAE, published model": vae(SemisupVAE),
        "game, deep receiver": game(DeepGame(), 64, lambda sender: sender),
        "game, published model": game(SignalGame.from_preset("paper"), 4096, lambda s: s.score),
    }


def scale_for(scores: jax.Array, support: float) -> float:
    """The largest scale, on a fine grid, at which sparsemax has at least that mean support."""
    scales = np.geomspace(1e-2, 1e6, 4000, dtype=np.float32)
    sizes = jax.lax.map(lambda s: (cvljax.sparsemax(s * scores) > 0).sum(-1).mean(), scales)
    return float(scales[np.asarray(sizes) >= support][-1])


def training_step(case: Case, method: str) -> Callable[[], Any]:
    # At this rate no weight moves, so the support stays as it was set.
    task = dataclasses.replace(case.task, method=method, learning_rate=1e-20)
    stepper = Stepper(task, case.info, make_mesh(1))
    state, key = stepper.initial_state(0), stepper.key(0, "training")
    if method == "sparsemax":
        model = stepper.model(state.weights)
        encoder = getattr(model, case.encoder)
        case.last_layer(encoder).kernel[...] *= scale_for(encoder(case.seen), case.support)
        state = state._replace(weights=state.weights._replace(params=nnx.state(model, nnx.Param)))
    batch = jax.device_put(Batch(case.examples, np.arange(BATCH), np.ones(BATCH, bool)))

    def step() -> Any:
        nonlocal state
        state, totals = stepper.update(state, key, batch)
        return totals["decoder_calls"]

    return step


def main() -> None:
    results = {}
    for name, case in cases().items():
        steps = {method: training_step(case, method) for method in METHODS}
        ms = race(steps, rounds=7)
        calls = {method: float(step()[0]) / BATCH for method, step in steps.items()}
        results[name] = {
            "ms": ms,
            "calls": calls,
            "sparsemax over one sample": ms["sparsemax"] / ms["sfe"],
            "dense over sparsemax": ms["dense"] / ms["sparsemax"],
        }
        print(name, results[name])
    vae, game = results["VAE, wide decoder"], results["game, deep receiver"]
    targets = check_targets(
        [
            (
                "VAE: a sparse step over a one-sample step",
                vae["sparsemax over one sample"],
                "<=",
                2,
            ),
            (
                "256 outcomes: a dense step over a sparse one",
                game["dense over sparsemax"],
                ">=",
                20,
            ),
        ]
    )
    save("step-benchmark", {"cases": results, "targets": targets})
    sys.exit(not all(target["met"] for target in targets.values()))


if __name__ == "__main__":
    main()
