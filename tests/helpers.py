"""Assertions and device layouts for all tests."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy.stats import chisquare

from cvljax._io.errors import InputError

SPLIT, SHARED = PartitionSpec("d"), PartitionSpec()


def close(actual, expected, atol=1e-6, rtol=1e-5):
    """Trees or plain lists of numbers agree, in shape too. NaN matches nothing."""

    def arrays(tree):
        leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, list))
        return [np.asarray(leaf, np.float64) for leaf in leaves]

    actual, expected = arrays(actual), arrays(expected)
    assert not any(np.isnan(leaf).any() for leaf in actual)
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, atol=atol, rtol=rtol)


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def on_four_devices(fn, in_specs=SPLIT, out_specs=SPLIT):
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("d",))
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def finite_difference(fn, x, step=1e-6):
    """The Jacobian by central differences, with the input's axes last."""
    x = np.asarray(x, np.float64)
    columns = [
        (np.asarray(fn(x + step * e)) - np.asarray(fn(x - step * e))) / (2 * step)
        for e in np.eye(x.size).reshape(x.size, *x.shape)
    ]
    return np.stack(columns, axis=-1).reshape(columns[0].shape + x.shape)


def fetched(kind):
    """The default model of an encoder class. Offline, the test is skipped."""
    try:
        return kind.pretrained()
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(str(error))


def fits(draws, allowed, probs):
    """Whether draws pass Pearson's test, with the rare outcomes pooled."""
    seen, counts = np.unique(draws, axis=0, return_counts=True)
    observed, expected = np.zeros(len(allowed)), probs * len(draws)
    observed[[allowed.tolist().index(z) for z in seen.tolist()]] = counts
    order = np.argsort(probs)
    cells = np.unique(np.maximum(expected[order].cumsum() // 50, 1), return_inverse=True)[1]
    return chisquare(*(np.bincount(cells, x[order]) for x in (observed, expected))).pvalue > 1e-4
