"""erm, mixup and the paper's method on CIFAR, with four trials each on validation data."""

from typing import Any

import tyro

from cvljax.tasks import ImageClassification
from experiments._table import Options, Row, rates, run_table

# From experiments.readings: a large clip only harms, and lam and the window matter little.
SHARED: dict[str, Any] = {"lam": 10.0, "search_steps": 1, "search_rate": 0.1}


def main(options: Options) -> None:
    def row(method: str, candidates: list[Any], **settings: Any) -> Row:
        task = ImageClassification.from_preset(options.preset, method=method, **settings)
        return Row(task, candidates)

    readings = [{"clip": x, "normalize_weights": on} for x in (2.0, 1.25) for on in (False, True)]
    rows = {
        "erm": row("erm", [*rates(0.05, 0.025, 0.1), {"weight_decay": 5e-3}]),
        "counterfactual": row("counterfactual", readings, **SHARED),
        "mixup": row("mixup", [{"prior": prior} for prior in (0.05, 0.1, 0.2, 0.4)]),
    }
    run_table(f"{options.data.resolve().name}-tuning", rows, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
