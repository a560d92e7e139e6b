"""An exact expectation over 64 codes, in your own `jax.pmap` or `jax.shard_map` step.

Each device sums over the support of its own rows, so only the gradients cross devices.
Run it with JAX_NUM_CPU_DEVICES=4 to try it without accelerators.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import cvljax

Params = dict[str, Array]


def loss(params: Params, x: Array) -> Array:
    def decode(x: Array, code: Array) -> Array:
        return ((x - params["codes"][code]) ** 2).sum()

    return cvljax.expectation(decode, cvljax.sparsemax(x @ params["encoder"]), x).mean()


def descend(params: Params, grads: Params) -> Params:
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)


@jax.jit
def one_device_step(params: Params, x: Array) -> Params:
    return descend(params, jax.grad(loss)(params, x))


def pmap_step(devices: list[Any]) -> Callable[[Params, Array], Params]:
    @functools.partial(jax.pmap, axis_name="batch", in_axes=(None, 0), out_axes=None)
    def step(params: Params, x: Array) -> Params:
        return descend(params, jax.lax.pmean(jax.grad(loss)(params, x), "batch"))

    return lambda params, x: step(params, x.reshape(len(devices), -1, x.shape[1]))


def shard_map_step(devices: list[Any]) -> Callable[[Params, Array], Params]:
    @jax.shard_map(mesh=Mesh(devices, ("batch",)), in_specs=(P(), P("batch")), out_specs=P())
    def mean_loss(params: Params, x: Array) -> Array:
        return jax.lax.pmean(loss(params, x), "batch")

    return jax.jit(lambda params, x: descend(params, jax.grad(mean_loss)(params, x)))


def train(step: Callable[[Params, Array], Params]) -> Params:
    rng = np.random.default_rng(0)
    params: Any = {"encoder": rng.normal(size=(8, 64)), "codes": rng.normal(size=(64, 8))}
    for x in rng.normal(size=(5, 8 * jax.device_count(), 8)):
        params = step(params, x)
    return params


if __name__ == "__main__":
    expected = train(one_device_step)
    for make in (pmap_step, shard_map_step):
        found = train(make(jax.devices()))
        error = max(np.abs(np.array(found[k]) - np.array(expected[k])).max() for k in found)
        print(f"{make.__name__} on {jax.device_count()} devices is within {error:.0e} of one")
