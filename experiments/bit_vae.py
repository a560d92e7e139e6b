"""The bit-vector VAE on Fashion-MNIST, with 32 and with 128 bits."""

from typing import Any

import tyro

from cvljax.tasks import BitVectorVAE
from experiments._table import Options, Row, rates, run_table

METHODS = [method for method in BitVectorVAE.methods if method not in ("dense", "sparsemax")]
# With --preset short, the whole table takes about three hours of one core.
SHORT: dict[str, Any] = {
    "steps": 1000,
    "batch_size": 16,
    "eval_every": 500,
    "evaluated": 256,
    "scored": 64,
    "samples": 256,
}
# Where the published settings for 128 bits differ from the preset, which is for 32.
WIDE: dict[str, dict[str, Any]] = {
    "k-sparsemax": {"learning_rate": 1e-3},
    "sparsemap": {"batch_size": 16, "steps": 344_000, "eval_every": 3440},
    "nvil": {"learning_rate": 5e-4},
    "gumbel": {"temperature_decay": 1e-4},
    "st-gumbel": {"temperature_decay": 1e-4, "learning_rate": 5e-4},
}


def main(options: Options) -> None:
    def row(method: str, bits: int, **settings: Any) -> Row:
        if options.preset == "short":
            return Row(
                BitVectorVAE(method=method, bits=bits, **SHORT, **settings), rates(3e-3, 1e-2)
            )
        if options.preset == "paper" and bits == 128:
            settings |= WIDE.get(method, {})
        task = BitVectorVAE.from_preset(options.preset, method=method, bits=bits, **settings)
        # Nothing is tuned again: each method keeps the rate that it chose at the short budget.
        return Row(task, rates(1e-2 if method in ("gumbel", "sum-and-sample") else 3e-3))

    rows = {}
    for bits in (32, 128):
        rows[f"{bits}-sparsemap-budget"] = row("sparsemap", bits, budget=bits // 2)
        rows |= {f"{bits}-{method}": row(method, bits) for method in METHODS}
        for method in ("k-sparsemax", "sparsemap", "gumbel"):
            rows[f"{bits}-{method}-slow"] = row(method, bits, score_penalty=0.1)
        # With one outcome the encoder has no gradient, so this is what a random code is worth.
        rows[f"{bits}-frozen"] = row("k-sparsemax", bits, k=1)
    run_table("bit-vae", rows, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
