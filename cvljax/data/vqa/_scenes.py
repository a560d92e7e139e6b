"""Generated VQA with changing priors.

A scene is a set of noisy region vectors, each a shape with a colour, a size and some dots. Every
question has a favourite answer in `train` and `val`, another in `test`, and none in `balanced`.
The scene always agrees with the answer, but its noise makes the favourite worth a bet.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from cvljax.data.images._regions import Regions
from cvljax.data.vqa._question import Question, guess_question_type

SHAPES = ("cube", "sphere", "cone", "ring", "star")
# Each question, its answer type, and the values of the property that it asks for.
_KINDS = (
    ("what colour is the {}?", "other", ("red", "green", "blue", "yellow", "purple")),
    ("is the {} large?", "yes/no", ("no", "yes")),
    ("how many dots are on the {}?", "number", ("0", "1", "2", "3")),
)
_CHOICES = np.array([len(SHAPES), *(len(values) for _, _, values in _KINDS)])
_OBJECTS = 5


def draw_answer(rng: np.random.Generator, choices: int, favourite: int, bias: float) -> int:
    offset = 0 if rng.random() < bias else int(rng.integers(1, choices))
    return (favourite + offset) % choices


def _draw_scene(rng: np.random.Generator, shape: int, asked: int, answer: int) -> NDArray[np.int64]:
    """Each object's shape and other properties. Only one object has `shape`."""
    objects = rng.integers(0, _CHOICES, (_OBJECTS, len(_CHOICES)))
    objects[:, 0] = (shape + rng.integers(1, len(SHAPES), _OBJECTS)) % len(SHAPES)
    objects[0, [0, 1 + asked]] = shape, answer
    return rng.permutation(objects)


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
            asked, shape = int(rng.integers(len(_KINDS))), int(rng.integers(len(SHAPES)))
            template, kind, answers = _KINDS[asked]
            if shift is None or bias is None:
                choice = int(rng.integers(len(answers)))
            else:
                choice = draw_answer(rng, len(answers), shape + shift, bias)
            text, answer = template.format(SHAPES[shape]), answers[choice]
            types, number = (kind, guess_question_type(text)), len(scenes)
            splits[name].append(Question(text, str(number), (answer,), answer, *types, number))
            scenes.append(_draw_scene(rng, shape, asked, choice))

    objects = np.concatenate(scenes)
    features = rng.normal(0, noise, (len(objects), _CHOICES.sum())).astype(np.float32)
    features[np.arange(len(objects))[:, None], objects + np.cumsum(_CHOICES) - _CHOICES] += 1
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
