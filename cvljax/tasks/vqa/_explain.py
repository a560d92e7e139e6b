"""The page that explains one answer of a vqa run."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray
from PIL import Image

from cvljax import counterfactual as cf
from cvljax._io.errors import InputError
from cvljax.report import Section
from cvljax.report._regions import draw_heat, draw_picture
from cvljax.tasks.vqa._data import Examples, reads_images
from cvljax.tasks.vqa._effects import region_effects, word_effects
from cvljax.tasks.vqa._images import picture_of, stored_pictures
from cvljax.tasks.vqa._model import Inputs, Model
from cvljax.tasks.vqa._predict import OneQuestion, answer, likeliest, prepare
from cvljax.train import Trained
from cvljax.train._batches import load
from cvljax.train._task import Rows

if TYPE_CHECKING:
    from cvljax.tasks.vqa._task import VQA

_POOL, _NEIGHBOURS = 2048, 4
# An answer is unsure below this probability, or within this of the next.
_LIKELY, _LEAD = 0.5, 0.2
_CHANGES = {"image": ("image",), "question": ("question",), "both": ("question", "image")}
_PARTS = {"question": ("tokens", "word_features"), "image": ("regions", "region_mask")}
_LEGEND = {
    "probability": "How likely the model holds that answer to be, from 0 to 1.",
    "region": "Its number. On a grid they run row by row from the top left.",
    "effect": "The percentage points that it adds to the answer's probability.",
    "weight": "Its share of the model's attention.",
    "probability of being seen": "How likely the model is to look at it.",
    "the model's answer": "With this in place of the one that was asked about.",
    "distance": "From the changed input, between the model's encodings.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query(OneQuestion):
    partners: int = 64
    """How many real examples to move towards."""


@dataclasses.dataclass(frozen=True)
class _Change:
    """The smallest change of some modalities that flips the answer."""

    u: float
    answer: int
    partner: int
    flipped: int
    """How many of the partners flip it at all."""
    summary: dict[str, Array]


def _summarize(model: Model, inputs: Inputs) -> dict[str, Array]:
    """The vectors that neighbours are found by. The regions' order should not matter."""
    regions, _, real = inputs["image"]
    return {"question": model.question(inputs), "image": regions.mean(1, where=real[..., None])}


@nnx.jit(static_argnums=3)
def _flip(model: Model, one: Any, others: Any, names: tuple[str, ...]) -> Any:
    theirs = model.encode(others, words=True)
    count = len(others["tokens"])
    ours = jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), model.encode(one, words=True))
    factual, partner = ({name: x[name] for name in names} for x in (ours, theirs))
    masks = {name: entry[-1] for name, entry in partner.items()}
    found = cf.flip(lambda x: model({**ours, **x}).logits, factual, partner, partner_mask=masks)
    mixed = cf.intervene(factual, partner, dict.fromkeys(names, found.u), partner_mask=masks)
    return found, _summarize(model, {**ours, **mixed})


def _smallest(model: Model, one: Any, others: Any, names: tuple[str, ...]) -> _Change | None:
    found, summary = jax.device_get(_flip(model, one, others, names))
    if not found.found.any():
        return None
    best = int(np.argmax(np.where(found.found, found.u, -1)))
    vectors = {name: summary[name][best] for name in names}
    return _Change(
        float(found.u[best]), int(found.answer[best]), best, int(found.found.sum()), vectors
    )


def _fit(batch: Any, like: Any) -> Any:
    """`batch` with as many words and regions as `like`. Mixing reads no others."""

    def resize(x: NDArray[Any], length: int) -> NDArray[Any]:
        missing = max(length - x.shape[1], 0)
        return np.pad(x[:, :length], [(0, 0), (0, missing), *[(0, 0)] * (x.ndim - 2)])

    return {name: resize(batch[name], x.shape[1]) for name, x in like.items()}


@nnx.jit
def _summary_of(model: Model, batch: Any) -> dict[str, Array]:
    return _summarize(model, model.encode(batch))


class _Pool:
    """Real examples: the partners and the neighbours of the one that is explained."""

    def __init__(self, task: "VQA", trained: Trained, one: Any) -> None:
        if trained.data is not None and not trained.data.exists():
            raise InputError(f"{trained.data} does not exist. Say where it is now, with --data.")
        self.split, first = next(iter(load(task, trained.data, trained.info).splits.items()))
        assert isinstance(first, Examples)
        self.examples, self._task, self._trained, self._one = first, task, trained, one
        self.rows = np.random.default_rng(0).permutation(len(first))[:_POOL]
        starts = range(0, len(self.rows), task.batch_size)
        batches = (
            first[np.resize(self.rows[i : i + task.batch_size], task.batch_size)] for i in starts
        )
        parts = [_summary_of(trained.model, batch) for batch in batches]
        self._vectors = jax.tree.map(lambda *x: np.concatenate(x)[: len(self.rows)], *parts)
        self._own = jax.device_get(_summary_of(trained.model, one))

    def neighbours(self, name: str, vector: Array) -> list[tuple[int, float]]:
        """The rows of the nearest distinct questions or images, and their distances."""
        questions = [self.examples.questions[row] for row in self.rows]
        labels = [q.text.lower() if name == "question" else q.image for q in questions]
        _, distinct = np.unique(labels, return_index=True)
        # The query is known by its encoding, since a copy of it may have any name.
        apart = np.linalg.norm(self._vectors[name][distinct] - self._own[name], axis=1)
        if not len(distinct := distinct[apart > 0.02 * np.median(apart)]):
            return []
        count = min(_NEIGHBOURS, len(distinct))
        index, distance = cf.nearest(vector[None], self._vectors[name][distinct], count)
        return list(zip(self.rows[distinct[index[0]]].tolist(), distance[0].tolist(), strict=True))

    def answer_with(self, name: str, row: int) -> tuple[str, float]:
        """The answer and its probability, when that row's question or image replaces the own."""
        theirs = {k: x for k, x in self.examples[np.array([row])].items() if k in _PARTS[name]}
        batch = {**self._one, **theirs}
        best = likeliest(self._trained, answer(self._trained.model, batch))[0]
        return best["answer"], best["probability"]

    def pictures(self, titles: dict[str, int]) -> dict[str, Any]:
        """Those rows' images, each with the model's answer to the question that is explained."""
        keys = {title: self.examples.questions[row].image for title, row in titles.items()}
        among = sorted({question.image for question in self.examples.questions})
        found = stored_pictures(self._task, self._trained, keys.values(), among)
        return {
            _captioned(title, *self.answer_with("image", titles[title])): draw_picture(found[key])
            for title, key in keys.items()
            if key in found
        }


def _captioned(title: str, best: str, probability: float) -> str:
    return f"{title}. The model answers {best} ({100 * probability:.1f}%)"


def _opening(query: Query, ranked: Rows, picture: Image.Image | None, sees: bool) -> Section:
    (best, chance), *others = ((row["answer"], row["probability"]) for row in ranked)
    named = sees and isinstance(query.image, str | Path)
    about = f"About {query.image}, the" if named else "The"
    text = [f"{about} answer is {best}, with a probability of {100 * chance:.1f}%."]
    if others and (chance < _LIKELY or chance - others[0][1] < _LEAD):
        text.append(
            f"The model is unsure: it gives {others[0][0]} {100 * others[0][1]:.1f}%. So small "
            "changes will alter its answer, and they say little of what it has learned."
        )
    shown = {} if picture is None else {_captioned("The image", best, chance): picture}
    figures = {title: draw_picture(each, 3) for title, each in shown.items()}
    return Section(str(query.question), text, {"Answers": ranked}, figures, legend=_LEGEND)


def explain(task: "VQA", trained: Trained, query: Query) -> list[Section]:
    if query.partners < 1:
        raise InputError(f"partners must be positive, not {query.partners}.")
    pooled, task, model = query.for_own_data(task), query.moved(task), trained.model
    one, boxes = prepare(task, trained, query)
    pool, seen = _Pool(pooled, trained, one), answer(model, one)
    ranked, index = likeliest(trained, seen), int(seen.logits[0].argmax())
    partners = pool.examples[pool.rows[: query.partners]]
    picture = picture_of(task, trained, query.image) if reads_images(task) else None
    sections = [_opening(query, ranked, picture, reads_images(task))]
    if reads_images(task):
        effects = region_effects(model, one, partners, index)
        sections.append(_regions_used(model, np.asarray(seen.regions[0]), effects, boxes, picture))
    for title, names in _CHANGES.items():
        if reads_images(task) or "image" not in names:
            heading = f"Changing {title if title == 'both' else f'the {title}'}"
            change = _smallest(model, one, _fit(partners, one), names)
            tried = f"{len(partners['tokens'])} examples from {pool.split}"
            sections.append(_changing(heading, pool, change, tried, trained.info["answers"]))
    if words := word_effects(task, trained, one, str(query.question), index):
        word, effect = max(words, key=lambda each: each[1])
        text = (
            f"Beneath each word are the percentage points that “{ranked[0]['answer']}” loses "
            f"without it. The most is {effect:z.1f}, for “{word}”."
        )
        sections.append(Section("The words that matter", [text], words=words))
    return sections


def _regions_used(
    model: Model,
    weights: NDArray[np.float32],
    effects: NDArray[np.float32],
    boxes: NDArray[np.float32] | None,
    picture: Image.Image | None,
) -> Section:
    used = [i for i in np.argsort(-weights, kind="stable") if weights[i] > 0]
    meaning = "probability of being seen" if model.attention.startswith("latent") else "weight"
    strongest = np.argsort(-np.abs(effects), kind="stable")[:8]
    tables = {
        "The largest effects, in percentage points": [
            {"region": int(i), "effect": float(effects[i])} for i in strongest
        ],
        "The heaviest": [{"region": int(i), meaning: float(weights[i])} for i in used[:8]],
    }
    text = [
        f"The image adds {effects.sum():z.1f} percentage points to the answer's probability, "
        "against an image of average regions. The effects share that out, by integrated gradients.",
        f"{len(used)} of the {len(weights)} regions have a {meaning} above zero.",
    ]
    figures = {}
    if boxes is not None:
        if len(boxes) > 1 and tuple(boxes[-1]) == (0, 0, 1, 1):
            text.append(f"Region {len(boxes) - 1} is the whole image, which the map leaves out.")
            boxes, effects = boxes[:-1], effects[:-1]
        title = "Red regions speak for the answer, and blue ones against"
        figures[title] = draw_heat(picture, boxes, effects, "percentage points")
    return Section("The regions that matter", text, tables, figures, legend=_LEGEND)


def _changing(
    heading: str, pool: _Pool, change: _Change | None, tried: str, answers: list[str]
) -> Section:
    if change is None:
        return Section(heading, [f"The answer survives every move towards {tried}."])
    partner = pool.examples.questions[row := pool.rows[change.partner]]
    parts = {"question": f"“{partner.text}”", "image": f"image {partner.image}"}
    target = " and ".join(parts[name] for name in change.summary)
    text = (
        f"Moving {1 - change.u:.1%} of the way to {target} changes the answer to "
        f"{answers[change.answer]}. That is the smallest move towards {tried}, of which "
        f"{change.flipped} change it at all."
    )
    tables, shown = {}, {}
    for name, vector in change.summary.items():
        found = [(pool.examples.questions[i], i, x) for i, x in pool.neighbours(name, vector)]
        rows = tables[f"The nearest real {name}s"] = list[dict[str, Any]]()
        for question, i, distance in found:
            best, probability = pool.answer_with(name, i)
            rows.append(
                {
                    name: question.text if name == "question" else question.image,
                    "the model's answer": best,
                    "probability": probability,
                    "distance": distance,
                }
            )
        if name == "image":
            shown = {f"Moved towards: {partner.image}": row}
            shown |= {f"Near the change: {q.image}": i for q, i, _ in found}
    return Section(heading, [text], tables, pool.pictures(shown) if shown else {}, legend=_LEGEND)
