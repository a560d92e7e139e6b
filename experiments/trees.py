"""A TreeLSTM task's table: latent trees against fixed ones, and against a frozen scorer."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import tyro
from flax import nnx

from cvljax import train
from cvljax._io.run_folder import RunFolder
from cvljax.tasks import TASKS
from cvljax.train._batches import load
from cvljax.train._config import stored_task
from cvljax.train._steps import Stepper, Weights, make_mesh
from experiments import _table

TEMPERATURES = [2.0**power for power in sorted(range(-8, 9), key=abs)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_table.Options):
    task: tyro.conf.Positional[Literal["tree-sentiment", "tree-nli", "tree-dictionary"]]
    glove: Path
    """The word vectors."""
    parses: Path | None = None
    """For the row parsed: a run of experiments.parse. SICK's folder has parses of its own."""


def choose_temperatures(kind: type[train.Task], runs: list[RunFolder]) -> dict[str, Any]:
    """As published: divide the scores by the temperature that does best on val. Ties go to 1."""
    task = stored_task(kind, runs[0])
    data = load(task, runs[0].config()["data"]["path"], runs[0].info())
    stepper, chosen = Stepper(task, data.info, make_mesh(1)), []
    stepper.initial_state(0)
    for run in runs:
        model = train.load_model(kind, run.path)

        def score(temperature: float, split: str, model: Any = model) -> dict[str, float]:
            model.encoder.temperature[...] = jnp.float32(temperature)
            weights = Weights(*nnx.state(model, nnx.Param, ...))
            return stepper.evaluate(weights, data.splits[split], 0)

        best = max(TEMPERATURES, key=lambda each: score(each, "val")[task.select])
        chosen.append({"temperature": best, "test": score(best, "test")})
    return {"with the temperature chosen on val": chosen}


def main(options: Options) -> None:
    kind = TASKS[options.task]

    def row(method: str, **settings: Any) -> _table.Row:
        task = kind.from_preset(options.preset, method=method, glove=options.glove, **settings)
        return _table.Row(task, _table.rates(task.learning_rate))

    rows = {method: row(method) for method in kind.methods if method != "parsed"}
    rows["sparsemap"] = rows["sparsemap"]._replace(
        more=functools.partial(choose_temperatures, kind)
    )
    try:
        parsed = row("parsed", parses=options.parses)
        parsed.task.check(options.data)
        rows["parsed"] = parsed
    except train.InputError as error:
        print(f"Leaving out parsed. {error}")
    rows["frozen"] = row("sparsemap", frozen_scorer=True)
    _table.run_table(f"{options.task}-{options.data.resolve().name}", rows, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
