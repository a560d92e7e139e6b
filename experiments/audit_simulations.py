"""How often the audit flags simulated models, sound ones and ones with a shortcut.

python -m experiments.audit_simulations
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from cvljax import counterfactual as cf
from experiments._results import save

EXAMPLES, AUDITS = 500, 200


class Case(NamedTuple):
    answers: int
    commonest: float
    """Its share. The others share the rest equally."""
    mistakes: float
    """How often the model reads the image wrongly, as any other answer."""
    guesses: float = 0.0
    """How often it gives the commonest answer instead."""
    per_image: int = 1
    """Questions about each image, which share their answer and their mistake."""
    groups: int = 1

    def shares(self) -> NDArray[np.float64]:
        rest = self.answers - 1
        return np.array([self.commonest, *[(1 - self.commonest) / rest] * rest])


def simulate(case: Case, seed: int) -> list[cf.Finding]:
    rng, images = np.random.default_rng(seed), EXAMPLES // case.per_image
    truth = rng.choice(case.answers, images, p=case.shares())
    slips = (rng.random(images) < case.mistakes) * rng.integers(1, case.answers, images)
    seen, guessed = (truth + slips) % case.answers, rng.random(EXAMPLES) < case.guesses
    inputs = {"question": np.arange(EXAMPLES), "image": np.arange(EXAMPLES) % images}
    return cf.audit(
        lambda x: np.where(guessed[x["question"]], 0, seen[x["image"]]),
        inputs,
        inputs["image"] % case.groups,
        labels=truth[inputs["image"]],
        key=jax.random.key(seed),
    )


def flagged(case: Case, audits: int) -> float:
    """The percentage of audits that flag any group."""
    runs = (simulate(case, seed) for seed in range(audits))
    return 100 * sum(any(each.flagged for each in found) for found in runs) / audits


def cases(guesses: float, **more: int) -> Iterator[Case]:
    for answers, mistakes in itertools.product((2, 3, 5, 10, 20), (0.0, 0.1, 0.2)):
        # The commonest answer is level with the others, or has twice their share, or more.
        level, twice = 1 / answers, 2 / (answers + 1)
        for commonest in sorted({twice, max(twice, 0.5), 0.8, *[level] * (not guesses)}):
            yield Case(answers, commonest, mistakes, guesses, **more)


def main() -> None:
    tables = {
        "sound": cases(0.0),
        "sound, 5 questions per image": cases(0.0, per_image=5),
        "sound, 10 groups": cases(0.0, groups=10),
        "sound, 25 questions per image": cases(0.0, per_image=25),
        "guesses": cases(0.3),
        "guesses, 5 questions per image": cases(0.3, per_image=5),
    }
    result = {}
    for title, each in tables.items():
        rows = result[title] = [{**x._asdict(), "flagged": flagged(x, AUDITS)} for x in each]
        shares = [row["flagged"] for row in rows]
        print(f"{title}: {len(rows)} cases, flagged {min(shares)}% to {max(shares)}%", flush=True)
        save("audit_simulations", {"examples": EXAMPLES, "audits": AUDITS, "tables": result})


if __name__ == "__main__":
    main()
