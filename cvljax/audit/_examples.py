"""Choosing the examples that an audit's page shows."""

import base64
import io
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cvljax.audit._cases import Cases, Shown
from cvljax.counterfactual._audit.asking import Trials
from cvljax.counterfactual._audit.inputs import Input
from cvljax.counterfactual._audit.verdicts import Rules

_EACH, _SIDE, _LONGEST = 4, 224, 300


class _Card(NamedTuple):
    kind: str
    place: int
    """Among the trials."""
    replaced: str = ""
    partner: int = -1


def _thumbnail(picture: Image.Image) -> str:
    small = picture.convert("RGB")
    small.thumbnail((_SIDE, _SIDE))
    small.save(content := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _choose(
    inputs: dict[str, Input], trials: Trials, rules: Rules, order: Sequence[int]
) -> list[_Card]:
    right = np.array(list(map(rules.score, trials.rows, trials.answers))) >= 0.5

    def varied(cards: Iterable[_Card]) -> list[_Card]:
        """The first few that share no input."""
        kept, seen = [], set[tuple[str, int]]()
        for card in cards:
            own = {(name, x.codes[trials.rows[card.place]]) for name, x in inputs.items()}
            if not seen & {(name, code) for name, code in own if name in rules.needs}:
                kept.append(card)
                seen |= own
            if len(kept) == _EACH:
                break
        return kept

    cards = []
    if rules.labels is not None:
        cards += varied(_Card("Wrong answers", place) for place in order if not right[place])
        cards += varied(_Card("Right answers", place) for place in order if right[place])
    else:
        cards += varied(_Card("Some answers", place) for place in order)
    for name in (name for name in trials.replaced if name in rules.needs):
        # A wrong answer that survives says more than a right one, which may be right for both.
        cards += varied(
            _Card(f"The same answer with another {name}", place, name, int(partner))
            for place in sorted(order[: 20 * _EACH], key=right.__getitem__) + list(order)
            for partner, again in zip(
                trials.partners[name][place], trials.replaced[name][place], strict=True
            )
            if partner >= 0 and rules.form(again) == rules.form(trials.answers[place])
        )
    return cards


def examples(
    cases: Cases, inputs: dict[str, Input], trials: Trials, rules: Rules, first: Sequence[Any]
) -> list[dict[str, Any]]:
    """Random ones, from the groups in `first` by turns and then from the rest."""
    rng = np.random.default_rng(0)
    turns = itertools.chain(*itertools.zip_longest(*map(rng.permutation, first)))
    order = [
        x for x in dict.fromkeys([*turns, *rng.permutation(len(trials.rows))]) if x is not None
    ]
    cards = _choose(inputs, trials, rules, order)
    shown: dict[tuple[str, int], Shown] = {}
    for name in inputs:
        rows = [int(trials.rows[card.place]) for card in cards]
        rows = sorted({*rows, *(card.partner for card in cards if card.replaced == name)})
        shown |= {(name, row): x for row, x in zip(rows, cases.show(name, rows), strict=True)}

    def describe(card: _Card) -> dict[str, Any]:
        row = int(trials.rows[card.place])
        parts = {name: shown[name, row] for name in inputs}
        if card.replaced:
            parts[f"other {card.replaced}"] = shown[card.replaced, card.partner]
        parts["the model" + ", both times" * bool(card.replaced)] = str(trials.answers[card.place])
        if rules.labels is not None:
            parts["label" + " of the first" * bool(card.replaced)] = str(rules.labels[row])
        texts = {name: x for name, x in parts.items() if isinstance(x, str)}
        return {
            "kind": card.kind,
            "texts": [
                [name.capitalize(), x[:_LONGEST] + "…" * (len(x) > _LONGEST)]
                for name, x in texts.items()
            ],
            "pictures": [
                {"title": name, "address": _thumbnail(x)}
                for name, x in parts.items()
                if not isinstance(x, str)
            ],
        }

    return list(map(describe, cards))
