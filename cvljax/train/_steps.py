"""The jitted steps: written for one device and mapped over all of them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from cvljax._core.arrays import is_float
from cvljax._io.errors import InputError
from cvljax.train import _hosts
from cvljax.train._batches import Batch, Layout, evaluation_batches
from cvljax.train._metrics import Means, Totals, sum_rows
from cvljax.train._precision import use_bfloat16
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


def make_mesh(devices: int | None, *, alone: bool = False) -> Mesh:
    """Over that many devices of each process, or of this one `alone`."""
    present = jax.local_devices()
    count = len(present) if devices is None else devices
    counts = [count] if alone else _hosts.gather(count)
    if len(set(counts)) > 1:
        raise InputError(f"The processes must use equally many devices, not {counts}.")
    if count < 1:
        raise InputError(f"devices must be positive, not {count}.")
    if count > len(present):
        hint = f' Call jax.config.update("jax_num_cpu_devices", {count}) before using JAX.'
        raise InputError(
            f"{count} devices were asked for, but JAX has {len(present)}."
            + (hint if present[0].platform == "cpu" else "")
        )
    owners = [jax.process_index()] if alone else range(jax.process_count())
    chosen = [device for owner in owners for device in jax.local_devices(owner)[:count]]
    return Mesh(np.array(chosen), (_AXIS,), axis_types=(AxisType.Auto,))


def _place(values: Any, sharding: NamedSharding) -> Any:
    if sharding.is_fully_addressable:
        return jax.device_put(values, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), values)


def replicate(values: Any, mesh: Mesh) -> Any:
    """NumPy arrays that every process has, on every device."""
    return _place(values, NamedSharding(mesh, _SHARED))


def leaf_name(path: tuple[Any, ...]) -> str:
    # Flax's name for a variable's content differs between versions, so it is left out.
    if getattr(path[-1], "name", None) in ("value", "raw_value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _overwrite(weights: Weights, initial: Mapping[str, Any]) -> Weights:
    leaves = [leaf for part in weights for leaf in jax.tree_util.tree_leaves_with_path(part)]
    shapes = {leaf_name(path): x.shape for path, x in leaves}
    for name, values in initial.items():
        if shapes.get(name) != values.shape:
            raise InputError(
                f"Data.initial has {name} of shape {values.shape}, but the model has {shapes}."
            )

    def choose(path: tuple[Any, ...], own: Array) -> Array:
        given = initial.get(leaf_name(path))
        return own if given is None else jnp.where(jnp.isnan(given), own, given).astype(own.dtype)

    return Weights(*(jax.tree_util.tree_map_with_path(choose, part) for part in weights))


def _split(model: nnx.Module) -> tuple[Any, Weights]:
    graph, *parts = nnx.split(model, nnx.Param, ...)
    return graph, Weights(*parts)


def _agree(new: Array, old: Array) -> Array:
    """One value for all devices, of a buffer that each may have updated on its own."""
    agreed: Array = lax.pmean(new, _AXIS) if new is not old and is_float(new) else new
    return agreed


class Stepper:
    """A task's model on some devices. Runs that share one share its compilations."""

    def __init__(self, task: Task, info: dict[str, Any], mesh: Mesh) -> None:
        self.task, self.mesh, self._info = task, mesh, info
        share = (jax.process_index(), jax.process_count()) if mesh.is_multi_process else (0, 1)
        self.layout = Layout(task.batch_size, mesh.size, task.accumulate, *share)
        self._graphs: dict[str, Any] = {}
        # Initialisers run once, so they are not worth optimising.
        self._initialise = jax.jit(
            self._first_state,
            out_shardings=NamedSharding(mesh, _SHARED),
            compiler_options={"xla_backend_optimization_level": 0},
        )
        self._update = jax.jit(self._next_state, donate_argnums=0)
        self._score = jax.jit(self._over_devices(self._score_on_device))
        self._assess = jax.jit(self._over_devices(self._assess_on_device))

    def with_schedule(self, steps: int) -> "Stepper":
        return Stepper(dataclasses.replace(self.task, steps=steps), self._info, self.mesh)

    def initial_state(self, seed: int, initial: Mapping[str, Any] | None = None) -> TrainState:
        state: TrainState = self._initialise(self.key(seed, "model"), dict(initial or {}))
        return state

    def place(self, batch: Batch) -> Batch:
        placed: Batch = _place(batch, NamedSharding(self.mesh, _SPLIT))
        return placed

    def _first_state(self, key: Array, initial: Mapping[str, Any]) -> TrainState:
        model = self.task.build(self._info, nnx.Rngs(key))
        if self.task.precision == "bfloat16":
            use_bfloat16(model)
        for mode in ("train", "eval"):
            getattr(model, mode)()
            self._graphs[mode], weights = _split(model)
        weights = _overwrite(weights, initial)
        optimizer = self.task.optimizer().init(weights.params)
        # The model's keys are folded from small numbers.
        carried = self.task.init_state(self._info, jax.random.fold_in(key, 2**31 - 1))
        state = TrainState(jnp.zeros((), jnp.int32), weights, optimizer, carried)
        # A weakly typed start would make the second step compile again.
        return TrainState(*jax.tree.map(_strongly_typed, state))

    def key(self, seed: int, purpose: str) -> Array:
        stream = ("model", "training", "evaluation").index(purpose)
        key = jax.random.fold_in(jax.random.key(seed), stream)
        placed: Array = jax.random.wrap_key_data(
            replicate(np.asarray(jax.random.key_data(key)), self.mesh)
        )
        return placed

    def model(self, weights: Weights, mode: str = "eval") -> Any:
        return nnx.merge(self._graphs[mode], *weights, copy=True)

    def _context(self, number: Array, key: Array, state: Any, batch: Batch) -> Step:
        shared, own = jax.random.split(jax.random.fold_in(key, number))
        keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(own, batch.places)
        return Step(number, shared, keys, batch.where, state, _AXIS)

    def _over_devices(self, fn: Callable[[Any, Array, Batch], Any]) -> Callable[..., Any]:
        specs = (_SHARED, _SHARED, _SPLIT)
        # The check refuses any loop that starts from a constant, as `nnx.RNN`'s does.
        return jax.shard_map(fn, mesh=self.mesh, in_specs=specs, out_specs=_SHARED, check_vma=False)

    def _own_gradients(self, state: TrainState, batch: Batch, step: Step, count: Array) -> Any:
        def share_of_loss(params: Any) -> tuple[Array, Any]:
            model = self.model(Weights(params, state.weights.buffers), "train")
            output = self.task.loss(model, batch.examples, step)
            totals = _totals(output, batch.where)
            buffers = jax.tree.map(_agree, _split(model)[1].buffers, state.weights.buffers)
            carried = state.task if output.state is None else output.state
            return totals["loss"][0] / count, (totals, buffers, carried)

        grads, rest = jax.grad(share_of_loss, has_aux=True)(state.weights.params)
        return grads, *rest

    def gradients(self, state: TrainState, key: Array, batch: Batch) -> Any:
        """The gradient of the global mean loss, the metrics, the buffers and the task's state."""

        def on_device(state: TrainState, key: Array, batch: Batch) -> Any:
            count, parts = lax.psum(jnp.sum(batch.where), _AXIS), self.task.accumulate

            def of_part(part: Batch, index: Array | None = None) -> Any:
                step = self._context(state.step, key, state.task, part)
                if index is not None:
                    step = dataclasses.replace(step, key=jax.random.fold_in(step.key, index))
                return self._own_gradients(state, part, step, count)

            def add_part(done: Any, part: tuple[Batch, Array]) -> tuple[Any, Totals]:
                grads, totals, *rest = of_part(*part)
                return (jax.tree.map(jnp.add, done[0], grads), *rest), totals

            if parts == 1:
                grads, totals, *rest = of_part(batch)
            else:
                stacked = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
                zeros = jax.tree.map(jnp.zeros_like, state.weights.params)
                start: Any = zeros, state.weights.buffers, state.task
                (grads, *rest), each = lax.scan(add_part, start, (stacked, jnp.arange(parts)))
                totals = jax.tree.map(lambda x: x.sum(0), each)
            return *lax.psum((grads, totals), _AXIS), *rest

        return self._over_devices(on_device)(state, key, batch)

    def _next_state(self, state: TrainState, key: Array, batch: Batch) -> tuple[TrainState, Totals]:
        grads, totals, buffers, carried = self.gradients(state, key, batch)
        params = state.weights.params
        updates, optimizer = self.task.optimizer().update(grads, state.optimizer, params)
        weights = Weights(optax.apply_updates(params, updates), buffers)
        totals["gradient_norm"] = jnp.stack([optax.tree.norm(grads), 1])
        return TrainState(state.step + 1, weights, optimizer, carried), totals

    def compile(self, state: TrainState, key: Array, batches: Iterable[Batch]) -> None:
        """Compile for these shapes now, so that a rare one does not hold the run up later."""
        for batch in batches:
            self._update.lower(state, key, self.place(batch)).compile()

    def update(self, state: TrainState, key: Array, batch: Batch) -> tuple[TrainState, Totals]:
        """Take one step. This uses up `state`."""
        result: tuple[TrainState, Totals] = self._update(state, key, batch)
        return result

    def _held_out(self, weights: Weights, key: Array, batch: Batch) -> tuple[Any, Any, Step]:
        state = self.task.init_state(self._info, key)
        step = self._context(jnp.zeros((), jnp.int32), key, state, batch)
        return self.model(weights), batch.examples, step

    def _score_on_device(self, weights: Weights, key: Array, batch: Batch) -> Any:
        output = self.task.evaluate(*self._held_out(weights, key, batch))
        totals = _totals(output, batch.where)
        if isinstance(partly := output.metrics.get("loss"), tuple):
            totals |= sum_rows({"loss": partly}, batch.where)
        return lax.psum(totals, _AXIS)

    def _assess_on_device(self, weights: Weights, key: Array, batch: Batch) -> Any:
        metrics = self.task.assess(*self._held_out(weights, key, batch))
        return lax.psum(sum_rows(metrics, batch.where), _AXIS)

    def _average(
        self, score: Callable[..., Totals], weights: Weights, split: Split, count: int, seed: int
    ) -> Means:
        means, key = Means(), self.key(seed, "evaluation")
        layout = dataclasses.replace(
            self.layout, size=self.layout.size // self.layout.parts, parts=1
        )
        for batch in evaluation_batches(split, count, layout):
            means.add(jax.device_get(score(weights, key, self.place(batch))))
        return means

    def means(self, weights: Weights, split: Split, seed: int, assessed: int = 0) -> Means:
        """The split's metrics, and the slow ones of its first `assessed` examples.

        An example's noise depends on the seed and its index alone.
        """
        means = self._average(self._score, weights, split, len(split), seed)
        means.totals |= self._average(self._assess, weights, split, assessed, seed).totals
        return means

    def evaluate(self, weights: Weights, split: Split, seed: int) -> dict[str, float]:
        return self.means(weights, split, seed).values()


def _totals(output: Output, where: Array) -> Totals:
    if not isinstance(output, Output):
        raise InputError("A task's loss must return a cvljax.train.Output.")
    return sum_rows({**output.metrics, "loss": output.loss}, where)


def _strongly_typed(x: Any) -> Any:
    x = jnp.asarray(x)
    return x.astype(x.dtype) if jax.typeof(x).weak_type else x
