"""The figure in the manual: each estimator's gradient for an untrained sender."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from cvljax import latent, report
from cvljax.tasks import SignalGame
from experiments._results import RESULTS, save


def main() -> None:
    task = SignalGame(games=64)
    data = task.load(None, None)
    model, batch = task.build(data.info, nnx.Rngs(0)), data.splits["train"][np.arange(64)]
    seen = batch["images"][np.arange(64), batch["target"]]
    games = {"seen": seen, "embedded": model.embed(batch["images"]), "target": batch["target"]}

    def decode(kernel: Any, game: Any, symbol: jax.Array) -> jax.Array:
        return -model.guess(game["embedded"], symbol)[game["target"]]

    found = latent.diagnose(
        lambda kernel, games: games["seen"] @ kernel,
        decode,
        model.sender.kernel[...],
        games,
        key=jax.random.key(0),
        features=seen,
        samples=1000,
    )
    report.print_diagnosis(found)
    figure = RESULTS.parent.parent / "docs" / "diagnosis.svg"
    report.plot_diagnosis(found).savefig(figure, metadata={"Date": None})
    save("diagnosis", {"methods": [dataclasses.asdict(each) for each in found]})


if __name__ == "__main__":
    main()
