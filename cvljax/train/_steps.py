"""The jitted steps: written for one device and mapped over all of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from cvljax._arrays import is_float
from cvljax._errors import InputError
from cvljax._tracing import vary, varying_axes
from cvljax.train._batches import Batch, evaluation_batches
from cvljax.train._metrics import Means, Totals
from cvljax.train._task import Output, Split, Step, Task

_AXIS = "batch"
_SHARED, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)


class Weights(NamedTuple):
    params: Any
    buffers: Any
    """The model's other variables, such as batch statistics."""


class TrainState(NamedTuple):
    step: Array
    weights: Weights
    optimizer: Any
    task: Any


def make_mesh(devices: int | None) -> Mesh:
    present = jax.devices()
    count = len(present) if devices is None else devices
    if count < 1:
        raise InputError(f"devices must be positive, not {count}.")
    if count > len(present):
        hint = f' Call jax.config.update("jax_num_cpu_devices", {count}) before using JAX.'
        raise InputError(
            f"{count} devices were asked for, but JAX has {len(present)}."
            + (hint if present[0].platform == "cpu" else "")
        )
    return Mesh(np.array(present[:count]), (_AXIS,), axis_types=(AxisType.Auto,))


def _totals(output: Output, where: Array) -> Totals:
    """Each metric's sum and count over this device's real rows."""
    if not isinstance(output, Output):
        raise InputError("A task's loss must return a cvljax.train.Output.")
    totals = {}
    for name, metric in {**output.metrics, "loss": output.loss}.items():
        values, mask = metric if isinstance(metric, tuple) else (metric, True)
        if jnp.shape(values) != where.shape:
            raise InputError(
                f"The task's {name} must be one value per row, with shape {where.shape}, "
                f"not {jnp.shape(values)}."
            )
        values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
        counted = where & mask
        total = jnp.sum(jnp.where(counted, values, 0))
        totals[name] = jnp.stack([total, jnp.sum(counted, dtype=total.dtype)])
    return totals


def _agree(x: Array) -> Array:
    """One value for all devices, of a variable that each has updated on its own."""
    if not varying_axes(x):
        return x
    agreed: Array = lax.pmean(x, _AXIS) if is_float(x) else lax.pmax(x, _AXIS)
    return agreed


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A task's model on some devices."""

    task: Task
    mesh: Mesh
    training_graph: Any
    evaluation_graph: Any

    @classmethod
    def create(
        cls, task: Task, info: dict[str, Any], seed: int, mesh: Mesh
    ) -> tuple["Stepper", TrainState]:
        graphs = []

        # One compilation, where running the initialisers eagerly would take one per shape.
        @functools.partial(jax.jit, out_shardings=NamedSharding(mesh, _SHARED))
        def initialise(key: Array) -> TrainState:
            model = task.build(info, nnx.Rngs(key))
            for set_mode in (model.train, model.eval):
                set_mode()
                graph, params, buffers = nnx.split(model, nnx.Param, ...)
                graphs.append(graph)
            weights, optimizer = Weights(params, buffers), task.optimizer().init(params)
            state = TrainState(jnp.zeros((), jnp.int32), weights, optimizer, task.init_state())
            # A weakly typed start would make the second step compile again.
            return jax.tree.map(_strongly_typed, state)  # type: ignore[no-any-return]

        state = initialise(_key(seed, "model"))
        return cls(task, mesh, *graphs), state

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, _SHARED))

    def model(self, weights: Weights) -> Any:
        return nnx.merge(self.evaluation_graph, *weights, copy=True)

    def _context(self, number: Array, key: Array, state: Any, batch: Batch) -> Step:
        shared, own = jax.random.split(jax.random.fold_in(key, number))
        keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(own, batch.places)
        return Step(number, shared, keys, batch.where, state, _AXIS)

    def _over_devices(self, fn: Callable[[Any, Array, Batch], Any]) -> Callable[..., Any]:
        specs = (_SHARED, _SHARED, _SPLIT)
        return jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=_SHARED)

    def gradients(self, state: TrainState, key: Array, batch: Batch) -> Any:
        """The gradient of the global mean loss, the metrics, the buffers and the task's state."""

        def on_device(state: TrainState, key: Array, batch: Batch) -> Any:
            step = self._context(state.step, key, state.task, batch)
            count = lax.psum(jnp.sum(batch.where), _AXIS)

            def share_of_loss(params: Any) -> tuple[Array, Any]:
                model = nnx.merge(self.training_graph, params, state.weights.buffers, copy=True)
                output = self.task.loss(model, batch.examples, step)
                totals = _totals(output, batch.where)
                buffers = nnx.split(model, nnx.Param, ...)[2]
                carried = state.task if output.state is None else output.state
                return totals["loss"][0] / count, (totals, buffers, carried)

            # With each device's own copy, the gradients are summed once, not in every loop turn.
            params = vary(state.weights.params, frozenset({_AXIS}))
            grads, (totals, *rest) = jax.grad(share_of_loss, has_aux=True)(params)
            return *lax.psum((grads, totals), _AXIS), *jax.tree.map(_agree, rest)

        return self._over_devices(on_device)(state, key, batch)

    def trainer(self, seed: int) -> Callable[[TrainState, Batch], tuple[TrainState, Totals]]:
        """A function that takes one step. It uses up the state that it is given."""
        key = self.replicate(_key(seed, "training"))

        @functools.partial(jax.jit, donate_argnums=0)
        def update(state: TrainState, key: Array, batch: Batch) -> tuple[TrainState, Totals]:
            grads, totals, buffers, carried = self.gradients(state, key, batch)
            params = state.weights.params
            updates, optimizer = self.task.optimizer().update(grads, state.optimizer, params)
            weights = Weights(optax.apply_updates(params, updates), buffers)
            totals["gradient_norm"] = jnp.stack([optax.tree.norm(grads), 1])
            return TrainState(state.step + 1, weights, optimizer, carried), totals

        return lambda state, batch: update(state, key, batch)

    def evaluator(self, seed: int) -> Callable[[Weights, Split], dict[str, float]]:
        """A function that scores a split. An example's noise depends on its index alone."""
        key = self.replicate(_key(seed, "evaluation"))

        def on_device(weights: Weights, key: Array, batch: Batch) -> Any:
            step = self._context(jnp.zeros((), jnp.int32), key, self.task.init_state(), batch)
            output = self.task.evaluate(self.model(weights), batch.examples, step)
            return lax.psum(_totals(output, batch.where), _AXIS)

        score = jax.jit(self._over_devices(on_device))

        def evaluate(weights: Weights, split: Split) -> dict[str, float]:
            means = Means()
            for batch in evaluation_batches(split, self.task.batch_size, self.mesh.size):
                means.add(jax.device_get(score(weights, key, batch)))
            return means.values()

        return evaluate


def _strongly_typed(x: Any) -> Array:
    x = jnp.asarray(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x  # type: ignore[no-any-return]


def _key(seed: int, purpose: str) -> Array:
    stream = ("model", "training", "evaluation").index(purpose)
    return jax.random.fold_in(jax.random.key(seed), stream)
