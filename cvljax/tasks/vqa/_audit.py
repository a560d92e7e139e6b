"""The shortcut audit of a vqa run, and what to do about it."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from cvljax import counterfactual as cf
from cvljax.audit._cases import Cases, Shown, choose_splits, question_groups
from cvljax.audit._conduct import conduct, more_data
from cvljax.report._audit import Audit
from cvljax.tasks.vqa._data import SHUFFLED, Examples, reads_images, with_vectors
from cvljax.tasks.vqa._images import stored_pictures
from cvljax.train import Trained
from cvljax.train._task import Advice

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

_STRONGER = 0.75


@functools.partial(jax.jit, static_argnums=0)
def _answer(graph: Any, weights: Any, batch: Any) -> Any:
    model = nnx.merge(graph, weights)
    return model(model.encode(batch)).logits.argmax(-1)


def audit(
    task: "VQA",
    trained: Trained,
    splits: Mapping[str, Examples],
    names: Sequence[str],
    **limits: Any,
) -> Audit | None:
    chosen = choose_splits({name: x for name, x in splits.items() if name != SHUFFLED}, names)
    parts = [splits[name] for name in chosen]
    questions = [question for part in parts for question in part.questions]
    # By name, since a model without images stores one blank for them all.
    keys, first, images = np.unique(
        [question.image for question in questions], return_index=True, return_inverse=True
    )
    tokens = np.concatenate([part.columns["tokens"] for part in parts])
    if len(keys) == 1 and (tokens == tokens[0]).all():
        return None
    stored = np.concatenate([part.images for part in parts])[first]
    # Splitting once saves walking the model at each of some hundred calls.
    (graph, weights), answers = nnx.split(trained.model), np.array(trained.info["answers"], object)

    def predict(inputs: dict[str, Any]) -> Any:
        words = with_vectors(inputs["question"], parts[0].texts)
        batch = words | parts[0].look_up(stored[inputs["image"]])
        return answers[np.asarray(_answer(graph, weights, batch))]

    def show(name: str, rows: Sequence[int]) -> list[Shown]:
        if name == "question":
            return [questions[row].text for row in rows]
        own = [questions[row].image for row in rows]
        pictures = stored_pictures(task, trained, own, keys.tolist())
        return [pictures.get(key, key) for key in own]

    cases = Cases(
        {"question": tokens, "image": images},
        [question.answers for question in questions],
        question_groups(questions, task.group_by),
        show,
        questions=questions,
        training=splits["train"].questions if "train" in splits and "train" not in chosen else (),
        strict=True,
        labels=[question.consensus for question in questions],
    )
    size = task.batch_size // task.accumulate
    return conduct(task.method, predict, cases, batch=size, splits=chosen, **limits)


def _remedy(task: "VQA") -> Advice:
    if not reads_images(task):
        return Advice("This model sees no image, so all that it has is the shortcut.")
    if task.method != "rival":
        reason = (
            "To train against the shortcut, use the method rival. It is worth it if the usual "
            "answers may be less usual in use, and otherwise costs a point or two."
        )
        # The best accuracy on the usual answers would choose weights that keep the shortcut.
        last = {"choose_weights": "last"} if task.choose_weights == "best" else {}
        return Advice(reason, "train", {"method": "rival", **last})
    if (cf.Rival.strength if task.strength is None else task.strength) < _STRONGER:
        reason = "To work harder against it, at more cost on the usual answers, raise the strength."
        return Advice(reason, "train", {"strength": _STRONGER})
    return Advice("Training against it was not enough. Add examples that have the rare answers.")


def _remedies(task: "VQA", audit: Audit) -> list[Advice]:
    image = audit.groups[0]["inputs"].get("image")
    if not reads_images(task) or image is None or image["adds"]["low"] > 0:
        return [_remedy(task)]
    reason = (
        "The images add nothing that could be measured, so the model has little to use in place of "
        "the shortcut. Train longer or on more examples"
        + ", or give it better features of photographs with --preset pretrained"
        * (task.image_model is None)
    )
    # More of the same objective would only cost accuracy.
    return [Advice(f"{reason}."), *[_remedy(task)] * (task.method != "rival")]


def advise(task: "VQA", audit: Audit | None) -> list[Advice]:
    found = []
    if audit is not None and audit.verdict == "shortcut":
        found += _remedies(task, audit)
    elif audit is not None and list(audit.splits) == ["val"]:
        if any(group["verdict"] == "too little data" for group in audit.groups):
            reason = "To judge more groups, audit all the held-out data, test included."
            found.append(Advice(reason, "audit"))
    elif audit is not None:
        found += [Advice(reason) for reason, _ in more_data(audit)]
    reason = "To answer new questions, put them in a table with the columns question and image."
    return [*found, Advice(reason, "predict", {"questions": "new.csv", "out": "predictions.csv"})]
