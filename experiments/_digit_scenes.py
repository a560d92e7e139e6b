"""A second changing-priors data set, built unlike the task's own and written as users' files.

An image is three to five pen-stroke digits, each in its own ink. A region's features are its
noisy pixels and its ink. Each image has two questions, in several wordings, and each question
has ten answers, a few of them wrong.
"""

import base64
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cvljax.data.images._digits import generate_digits
from cvljax.data.vqa._question import Question
from cvljax.data.vqa._scenes import draw_answer
from cvljax.data.vqa._vqa_json import write_vqa_cp

INKS = ("black", "blue", "brown", "green", "grey", "orange", "pink", "red")
WORDINGS = ("which digit is written in {}?", "what number is in {} ink?", "read the {} digit")
SIZES = {"train": 12_000, "val": 3000, "test": 3000, "balanced": 3000}
NOISE, BIAS = 0.3, 0.8


def tsv_line(image: int, features: NDArray[np.float32]) -> str:
    """An image in the bottom-up format, with its regions in a row."""
    left = 10 * np.arange(len(features), dtype=np.float32)
    boxes = np.stack([left, 0 * left, left + 10, 0 * left + 10], axis=1)
    blobs = (base64.b64encode(x.astype("<f4").tobytes()).decode() for x in (boxes, features))
    return "\t".join([*map(str, (image, 10 * len(left), 10, len(left))), *blobs]) + "\n"


def write_digit_scenes(folder: Path) -> None:
    rng, lines = np.random.default_rng(0), []
    usual = rng.integers(0, 10, len(INKS))
    favourites = {"train": usual, "val": usual, "test": usual + rng.integers(1, 10, len(INKS))}
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, size) in enumerate(SIZES.items()):
        drawn, questions = generate_digits(size, seed), []
        small = drawn.pixels.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(size, -1) / 255
        by_digit = [small[drawn.labels == digit] for digit in range(10)]
        for image in range(len(lines), len(lines) + size // 2):
            inks = rng.permutation(len(INKS))[: rng.integers(3, 6)]
            digits = rng.integers(0, 10, len(inks))
            for slot, ink in enumerate(inks[:2]):
                if split in favourites:
                    digits[slot] = draw_answer(rng, 10, favourites[split][ink], BIAS)
                said = np.where(rng.random(10) < 0.05, rng.integers(0, 10, 10), digits[slot])
                text = rng.choice(WORDINGS).format(INKS[ink])
                answers, types = tuple(map(str, said)), ("number", text.split()[0])
                questions.append(
                    Question(text, str(image), answers, str(digits[slot]), *types, 2 * image + slot)
                )
            pixels = np.stack([by_digit[d][rng.integers(len(by_digit[d]))] for d in digits])
            features = np.hstack([rng.normal(pixels, NOISE), np.eye(len(INKS))[inks]])
            lines.append(tsv_line(image, rng.permutation(features)))
        write_vqa_cp(folder, split, questions)
    (folder / "features.tsv").write_text("".join(lines))
