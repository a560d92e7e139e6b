"""Generated VQA with changing priors.

A scene is a set of noisy region vectors, each showing one coloured shape. Every question has a
favourite answer in `train` and `val`, another in `test`, and none in `balanced`. The scene
always agrees with the answer, so only a model that leans on the question loses accuracy.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from cvljax.data._question import Question, guess_question_type
from cvljax.data._regions import Regions

SHAPES = ("cube", "sphere", "cone", "ring", "star")
COLOURS = ("red", "green", "blue", "yellow", "purple")
_KINDS = (
    ("what colour is the {}?", "other", COLOURS),
    ("is there a {}?", "yes/no", ("no", "yes")),
    ("how many {}s are there?", "number", ("0", "1", "2", "3")),
)
_OBJECTS, _WIDTH = 5, 16


def draw_answer(rng: np.random.Generator, choices: int, favourite: int, bias: float) -> int:
    offset = 0 if rng.random() < bias else int(rng.integers(1, choices))
    return (favourite + offset) % choices


def _draw_scene(rng: np.random.Generator, kind: str, shape: int, answer: int) -> NDArray[np.int64]:
    """Each object's shape and colour."""
    shapes = (shape + rng.integers(1, len(SHAPES), _OBJECTS)) % len(SHAPES)
    colours = rng.integers(0, len(COLOURS), _OBJECTS)
    if kind == "other":
        shapes[0], colours[0] = shape, answer
    else:
        shapes[:answer] = shape
    return rng.permutation(np.stack([shapes, colours], axis=1))


def generate_scenes(
    examples: int, noise: float, bias: float | None
) -> tuple[dict[str, list[Question]], Regions]:
    """`examples` training questions, and a quarter as many in each other split.

    `bias` is the favourite answer's share; with `None` no split has favourites.
    """
    rng = np.random.default_rng(0)
    held_out = max(examples // 4, 1)
    # Each split's size, and how far its favourites are moved.
    plan = {
        "train": (examples, 0),
        "val": (held_out, 0),
        "test": (held_out, 1),
        "balanced": (held_out, None),
    }
    splits: dict[str, list[Question]] = {name: [] for name in plan}
    scenes: list[NDArray[np.int64]] = []
    for name, (count, shift) in plan.items():
        for _ in range(count):
            template, kind, answers = _KINDS[rng.integers(len(_KINDS))]
            shape = int(rng.integers(len(SHAPES)))
            if shift is None or bias is None:
                choice = int(rng.integers(len(answers)))
            else:
                choice = draw_answer(rng, len(answers), shape + shift, bias)
            text, answer = template.format(SHAPES[shape]), answers[choice]
            types, number = (kind, guess_question_type(text)), len(scenes)
            splits[name].append(Question(text, str(number), (answer,), answer, *types, number))
            scenes.append(_draw_scene(rng, kind, shape, choice))

    objects = np.concatenate(scenes)
    features = rng.normal(0, noise, (len(objects), _WIDTH)).astype(np.float32)
    for column in (objects[:, 0], len(SHAPES) + objects[:, 1]):
        features[np.arange(len(objects)), column] += 1
    # The objects stand in a row.
    left = np.tile(np.arange(_OBJECTS, dtype=np.float32), len(scenes))
    boxes = np.stack([left, 0 * left, left + 1, 0 * left + _OBJECTS], axis=1) / _OBJECTS
    return splits, Regions(
        {str(row): row for row in range(len(scenes))},
        np.arange(len(scenes) + 1) * _OBJECTS,
        features,
        boxes.astype(np.float32),
        hashlib.sha256(features.data).hexdigest(),
    )
