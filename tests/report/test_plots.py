import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from cvljax import Mixture, report
from tests.helpers import close


def texts(figure):
    figure.savefig(io.BytesIO(), format="svg")
    return [text.get_text() for text in figure.axes[0].texts]


def test_points_land_where_their_probabilities_say():
    figure = report.plot_simplex({"a": [[1, 0, 0], [0.5, 0.5, 0]], "b": [0, 0, 1]}, ["$_{$", *"yz"])
    first, second = (each.get_offsets().data for each in figure.axes[0].collections)
    close((first, second), ([[0, 0], [0.5, 0]], [[0.5, 0.75**0.5]]))
    assert texts(figure) == ["$_{$", "y", "z"]


def test_an_alignment_leaves_out_zeros_and_padding():
    axes = Figure().add_subplot()
    figure = report.plot_alignment([[0.75, 0.25, 9], [0, 1, 9]], ["a", "$_{$"], "xy", ax=axes)
    assert figure is axes.figure
    assert texts(figure) == ["0.75", "0.25", "1.00"]


def test_support_sizes_are_averaged_over_examples():
    (line,) = report.plot_support([[2, 4], [1, 1]]).axes[0].lines
    close(line.get_ydata(), [3, 1])


def test_trees_are_drawn_likeliest_first():
    heads = np.array([[0, 0, -1], [-1, -1, -1], [1, 1, -1]])
    mixture = Mixture(np.array([0.3, 0, 0.7]), heads, None, True)
    assert texts(report.plot_trees("ab", mixture)) == ["70.0%", "a", "b", "30.0%", "a", "b"]
    with pytest.raises(ValueError, match="words has 3 entries, but the trees have 2"):
        report.plot_trees("abc", mixture)


@pytest.mark.parametrize(
    "call",
    [
        lambda: report.plot_simplex(np.ones(4)),
        lambda: report.plot_alignment(np.ones((2, 2)), "abc", "ab"),
        lambda: report.plot_support([]),
    ],
)
def test_a_wrong_shape_is_named(call):
    with pytest.raises(ValueError, match="shape"):
        call()
