"""The signalling game: every estimator, on the features or images under --data."""

import tyro

from cvljax.tasks import SignalGame
from experiments._table import Options, Row, rates, run_table

# At 0.005 every sampler is at least 7 points worse on val than at 0.02.
SUMMED, SAMPLED = (0.005, 0.02), (0.02, 0.05, 0.12)
# Tried for the dense sum alone, so that the baseline is not merely untuned.
FURTHER = [(0.01, 0.1), (0.005, 0.03), (0.01, 0.03), (0.02, 0.03), (0.01, 0.0)]


def main(options: Options) -> None:
    def row(method: str) -> Row:
        tried = SUMMED if method in ("dense", "sparsemax", "k-sparsemax") else SAMPLED
        return Row(SignalGame.from_preset(options.preset, method=method), rates(*tried))

    # Over classes, sparsemap is sparsemax.
    rows = {method: row(method) for method in SignalGame.methods if method != "sparsemap"}
    if options.preset != "paper":
        further = [{"learning_rate": rate, "entropy_weight": weight} for rate, weight in FURTHER]
        rows["dense-tuned"] = Row(rows["dense"].task, further)
    run_table("signal-game", rows, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
