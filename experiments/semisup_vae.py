"""The semi-supervised VAE on MNIST: sparsemax against the dense sum, then every estimator."""

import tyro

from cvljax.tasks import SemisupVAE
from experiments._table import Options, Row, rates, run_table

SHORT = {"steps": 3000, "warm_steps": 1000, "eval_every": 1000}


def main(options: Options) -> None:
    def row(method: str, **budget: int) -> Row:
        return Row(
            SemisupVAE.from_preset(options.preset, method=method, **budget), rates(1e-3, 3e-3)
        )

    # Over classes, sparsemap is sparsemax.
    methods = [method for method in SemisupVAE.methods if method != "sparsemap"]
    if options.preset == "cpu":
        # The preset as it stands. The rates are compared at the short budget.
        usual = rates(SemisupVAE.learning_rate)
        rows = {method: Row(SemisupVAE(method=method), usual) for method in ("sparsemax", "dense")}
        rows |= {f"{method}-short": row(method, **SHORT) for method in methods}
    else:
        rows = {method: row(method) for method in methods}
    run_table("semisup-vae", rows, options)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
