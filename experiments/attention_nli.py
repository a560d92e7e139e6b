"""Inference with a latent matching or alignment as attention, beside softmax."""

import dataclasses
from pathlib import Path

import tyro

from cvljax.tasks import AttentionNLI
from experiments import _table


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_table.Options):
    glove: Path
    """The word vectors."""


def main(options: Options) -> None:
    rows = {}
    for method in AttentionNLI.methods:
        task = AttentionNLI.from_preset(options.preset, method=method, glove=options.glove)
        rows[method] = _table.Row(task, _table.rates(task.learning_rate))
    _table.run_table(f"attention-nli-{options.data.resolve().name}", rows, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
