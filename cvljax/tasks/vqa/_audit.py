"""The shortcut audit of a vqa run."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

from cvljax import counterfactual as cf
from cvljax.counterfactual._audit import FEWEST
from cvljax.tasks.vqa._data import Examples, with_vectors
from cvljax.tasks.vqa._model import Model

TITLE = "Shortcut audit: how often a validation answer survives a replacement, in percent"
_MOST = 2000


@functools.partial(jax.jit, static_argnums=0)
def _answer(graph: Any, weights: Any, batch: Any) -> Any:
    model = nnx.merge(graph, weights)
    return model(model.encode(batch)).logits.argmax(-1)


def audit_rows(model: Model, examples: Examples, batch: int) -> list[dict[str, Any]]:
    """One row per type of question, from at most `_MOST` questions, evenly spaced."""
    rows = np.arange(0, len(examples), -(-len(examples) // _MOST))
    if len(rows) < 2:
        return []
    # By name, since a model without images stores one blank for them all.
    names = [examples.questions[row].image for row in rows]
    _, first, images = np.unique(names, return_index=True, return_inverse=True)
    stored = examples.images[rows[first]]
    # Splitting once saves walking the model at each of some hundred calls.
    graph, weights = nnx.split(model)
    findings = cf.audit(
        lambda x: _answer(
            graph,
            weights,
            with_vectors(x["question"], examples.texts) | examples.look_up(stored[x["image"]]),
        ),
        {"image": images, "question": examples.columns["tokens"][rows]},
        [examples.questions[row].question_type for row in rows],
        key=jax.random.key(0),
        batch=batch,
    )
    table: dict[Any, dict[str, Any]] = {}
    for found in findings:
        empty = {"new image": None, "new question": None, "shortcut": "too few"}
        known = {"type": found.type, "questions": found.examples, "by chance": 100 * found.chance}
        row = table.setdefault(found.type, {**known, **empty})
        row[f"new {found.replaced}"] = 100 * found.survival
        # An image offers few answers, so even a sound model often keeps one for a new question.
        if found.replaced == "image" and found.examples >= FEWEST:
            row["shortcut"] = "yes" if found.flagged else "no"
    return list(table.values())
