"""The README's picture."""

from pathlib import Path

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import cvljax
from cvljax import report
from cvljax.report._plots import save, styled
from cvljax.structures import Matching


def main() -> None:
    scores = 0.7 * jax.random.normal(jax.random.key(0), (150, 3))
    similarity = jnp.array([[0.4, 0.8, -0.4], [1.2, 3.2, 0.4], [-1.2, 0.8, -0.4]])
    with styled():
        figure = Figure(figsize=(8, 2.5), layout="constrained")
        left, middle, right = figure.subplots(1, 3)
        report.plot_simplex(jax.nn.softmax(scores), "abc", ax=left)
        report.plot_simplex(cvljax.sparsemax(scores), "abc", ax=middle)
        aligned = cvljax.sparsemap(similarity, Matching()).marginals
        report.plot_alignment(aligned, ["dog", "on", "wheels"], ["hond", "op", "wielen"], ax=right)
        left.set_title("softmax: every class counts")
        middle.set_title("sparsemax: exact zeros")
        right.set_title("SparseMAP: two matchings of six")
    save(figure, Path(__file__).parent.parent / "docs" / "overview.svg")


if __name__ == "__main__":
    main()
