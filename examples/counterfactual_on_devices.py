"""Counterfactual training in your own `jax.pmap` or `jax.shard_map` step.

With `axis_name`, partners come from the whole batch and the loss is its mean. Every device gets
the same key and state. Run it with JAX_NUM_CPU_DEVICES=4 to try it without accelerators.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from cvljax import counterfactual as cf

Arrays = dict[str, Array]
Step = Callable[[Arrays, cf.State, Array, Arrays], tuple[Arrays, cf.State]]


def encode(params: Arrays, batch: Arrays) -> Arrays:
    return {name: batch[name] @ params[name] for name in ("question", "image")}


def log_prob(params: Arrays, inputs: Arrays, batch: Arrays) -> Array:
    return jax.nn.log_sigmoid(batch["answer"] * (inputs["question"] * inputs["image"]).sum(1))


def descend(params: Arrays, grads: Arrays) -> Arrays:
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)


def step_with(loss: Callable[..., Any], agree: Callable[[Arrays], Arrays] = dict) -> Step:
    def step(params: Arrays, state: cf.State, key: Array, batch: Arrays) -> Any:
        grads, (state, _) = jax.grad(loss, has_aux=True)(params, state, key, batch)
        return descend(params, agree(grads)), state

    return step


one_device_step = jax.jit(step_with(cf.make_loss(encode, log_prob)))
loss_of_all = cf.make_loss(encode, log_prob, axis_name="batch")


def pmap_step(devices: list[Any]) -> Step:
    own = step_with(loss_of_all, functools.partial(jax.lax.pmean, axis_name="batch"))
    mapped = jax.pmap(own, "batch", in_axes=(None, None, None, 0), out_axes=None)

    def step(params: Arrays, state: cf.State, key: Array, batch: Arrays) -> Any:
        shares = jax.tree.map(lambda x: x.reshape(len(devices), -1, *x.shape[1:]), batch)
        return mapped(params, state, key, shares)

    return step


def shard_map_step(devices: list[Any]) -> Step:
    # Here JAX itself sums the gradients of what all the devices share.
    specs = {"in_specs": (P(), P(), P(), P("batch")), "out_specs": P()}
    return jax.jit(jax.shard_map(step_with(loss_of_all), mesh=Mesh(devices, ("batch",)), **specs))


def train(step: Step) -> Arrays:
    rng, state = np.random.default_rng(0), cf.init_state()
    params: Any = {name: rng.normal(0, 0.3, (8, 8)) for name in ("question", "image")}
    for key in jax.random.split(jax.random.key(0), 6):
        question, image = rng.normal(size=(2, 8 * jax.device_count(), 8))
        batch = {"question": question, "image": image, "answer": np.sign(image[:, 0])}
        params, state = step(params, state, key, batch)
    return params


if __name__ == "__main__":
    expected = train(one_device_step)
    for make in (pmap_step, shard_map_step):
        found = train(make(jax.devices()))
        error = max(np.abs(np.array(found[k]) - np.array(expected[k])).max() for k in found)
        print(f"{make.__name__} on {jax.device_count()} devices is within {error:.0e} of one")
