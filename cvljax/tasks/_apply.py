"""Running a trained model over a split, for `predict` and `explain`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from cvljax._io.errors import InputError
from cvljax._io.terminal import progress_bar, say
from cvljax.train import Split, Task
from cvljax.train._batches import Layout, evaluation_batches

# A page of more examples than this is of no use, and takes minutes to draw.
_MOST_EXPLAINED = 20


def apply(
    fn: Callable[[Any, Any, Any], Any],
    task: Task,
    model: Any,
    split: Split,
    size: int | None = None,
    *,
    verbose: bool = True,
) -> list[Any]:
    """Each example's row of `fn(task, model, batch)`. One `size` compiles once for any split."""
    graph, state = nnx.split(model)
    size, results = size or min(task.batch_size // task.accumulate, len(split)), {}
    with progress_bar("Reading", len(split), show=verbose and size < len(split)) as show:
        for batch in evaluation_batches(split, len(split), Layout(size)):
            found = jax.device_get(_run(fn, task, graph, state, batch.examples))
            for row in np.flatnonzero(batch.where):
                results[batch.places[row]] = jax.tree.map(lambda x: x[row], found)  # noqa: B023
            show(len(results), "")
    return [results[place] for place in range(len(split))]


def _call(fn: Callable[..., Any], task: Task, graph: Any, state: Any, batch: Any) -> Any:
    return fn(task, nnx.merge(graph, state), batch)


_run = jax.jit(_call, static_argnums=(0, 1, 2))


def likeliest(info: dict[str, Any], probs: Any) -> dict[str, Any]:
    return {"label": info["labels"][int(probs.argmax())], "probability": float(probs.max())}


def require_few(count: int) -> None:
    if count > _MOST_EXPLAINED:
        raise InputError(f"explain takes at most {_MOST_EXPLAINED} examples, not {count:,}.")


def warn_of_unknown_words(words: Iterable[str], info: dict[str, Any]) -> None:
    if unknown := sorted(set(words) - set(info["words"])):
        more = f" and {len(unknown) - 10:,} more" * (len(unknown) > 10)
        say(f"These are read as the unknown word: {', '.join(unknown[:10])}{more}.")
