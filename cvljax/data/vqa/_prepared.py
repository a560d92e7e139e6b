"""Questions about images, to and from TFDS. We write one record for each image."""

import collections
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._tfds.prepared import Content, Feature, Kind, Prepared, Row, StoredImage, library
from cvljax.data.images import FileIndex, Source
from cvljax.data.images._prepared import encode_image, image_feature
from cvljax.data.images._regions import Record, Regions, cached_regions
from cvljax.data.vqa._bottom_up import find_bottom_up, read_bottom_up
from cvljax.data.vqa._question import (
    ANSWER_TYPES,
    Question,
    guess_answer_type,
    guess_question_type,
    image_key,
    require_images,
)
from cvljax.data.vqa._question_splits import Splits, read_listed

_TEXTS = ("question", "multiple_choice_answer", "answer_type", "question_type", "question_id")
_NUMBERS = ("position", "answer_count")


def convert(files: list[File], root: Path, pictures: list[File] | None = None) -> Content:
    (splits, notes), kinds = read_listed(root, files), library().features
    asked = {question.image: question for each in splits.values() for question in each}
    about = {name: kinds.Text() for name in _TEXTS}
    # Without TensorFlow, TFDS cannot store lists of different lengths within a list.
    most = max(len(question.answers) for each in splits.values() for question in each)
    about["answers"] = kinds.Tensor(shape=(most,), dtype=np.str_)
    about |= dict.fromkeys(_NUMBERS, np.int64)
    features = {"image_id": kinds.Text(), "questions": kinds.Sequence(about)}
    images, regions = {}, None
    if tables := find_bottom_up(pictures or files):
        regions = read_bottom_up(tables)
        require_images(asked, regions.index, ", ".join(map(str, tables)))
        for name, width in {"features": regions.width, "boxes": 4}.items():
            features[name] = kinds.Tensor(shape=(None, width), dtype=np.float32, encoding="bytes")
    elif (
        images := FileIndex(pictures or files, root).match(asked).by_name()
    ) or pictures is not None:
        require_images(asked, images, "--images" if pictures is not None else str(root))
        features["image"] = image_feature()
    else:
        notes.append("There are no images, so a run on this set needs --images or --blind.")

    def examples(questions: list[Question]) -> Iterator[dict[str, Any]]:
        by_image = collections.defaultdict(list)
        for position, q in enumerate(questions):
            identity = "" if q.identity is None else str(q.identity)
            texts = q.text, q.consensus, q.answer_type, q.question_type, identity
            values = {**dict(zip(_TEXTS, texts, strict=True)), "position": position}
            answers = [*q.answers, *[""] * (most - len(q.answers))]
            by_image[q.image].append({**values, "answers": answers, "answer_count": len(q.answers)})
        for key, own in by_image.items():
            example: dict[str, Any] = {"image_id": key, "questions": own}
            if regions is not None:
                rows = regions.rows(regions.index[key])
                example |= {"features": regions.features[rows], "boxes": regions.boxes[rows]}
            yield {**example, "image": encode_image(images[key])} if images else example

    return Content(features, {name: examples(each) for name, each in splits.items()}, notes)


class PreparedQuestions:
    """A set with one question in each record, or with a sequence of them."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._splits = prepared, prepared.splits("balanced")
        self._image = prepared.find(("image", "*"), ("image",))
        self._features = prepared.find(("features",), ("float",), 2)
        self._id = prepared.find(("image_id", "file_name"), ("text", "integer"))

    def _rows(self) -> Iterator[tuple[str, str, Row]]:
        """Each record, after its split and its image's key."""
        for split, shards in self._splits.items():
            for row in shards:
                if self._id is None and (seen := self._image or self._features):
                    key = hashlib.sha256(bytes(row.get(seen))).hexdigest()[:16]
                else:
                    key = row.get(
                        self._id or self._prepared.need(("image_id",), ("text", "integer"))
                    )
                yield split, key if self._prepared.format else image_key(key), row

    def questions(self, notes: list[str]) -> Splits:
        prepared = self._prepared
        text = prepared.need(("question",), ("text",), 0, 1)
        ranks = text.rank, text.rank + 1
        columns = {"answers": prepared.need(("answers", "answer"), ("text", "class"), *ranks)}
        for name in (*_TEXTS, *_NUMBERS):
            kinds: list[Kind] = ["integer"] if name in _NUMBERS else ["text", "class", "integer"]
            if feature := prepared.find((name,), kinds, text.rank):
                columns[name] = feature
        found = collections.defaultdict(list)
        unanswered: collections.Counter[str] = collections.Counter()
        for split, image, row in self._rows():
            values = [row.get(each) if text.rank else [row.get(each)] for each in columns.values()]
            if len(set(map(len, values))) > 1:
                raise InputError(f"{row}: {', '.join(columns)} must be equally long.")
            for cells in zip(*values, strict=True):
                given = dict(zip(columns, cells, strict=True))
                if question := _question(given, image, row):
                    found[split].append((given.get("position", 0), question))
                else:
                    unanswered[split] += 1
        notes += [
            f"{n:,} {s} questions have no answer, and are left out." for s, n in unanswered.items()
        ]
        if not found:
            raise InputError(f"{prepared.folder} has no question with an answer.")
        return {
            s: [q for _, q in sorted(each, key=lambda pair: pair[0])] for s, each in found.items()
        }

    def images(self, keys: Sequence[str]) -> dict[str, Source]:
        """As `match_images`."""
        if (image := self._image) is None:
            return {}
        stored = {key: StoredImage(row.shards, row.index, image) for _, key, row in self._rows()}
        return {key: stored[key] for key in sorted(keys) if key in stored}

    def regions(self) -> Regions | None:
        if (features := self._features) is None:
            return None
        stamps = [shards.stamp for shards in self._splits.values()]
        return cached_regions(["prepared", *stamps], lambda: self._records(features))

    def _records(self, feature: Feature) -> Iterator[Record]:
        boxes, seen, width = self._prepared.find(("boxes",), ("float",), 2), set(), 0
        for _, key, row in self._rows():
            if key not in seen:
                seen.add(key)
                values = row.get(feature).astype(np.float32)
                corners = row.get(boxes) if boxes else np.tile([0, 0, 1, 1], (len(values), 1))
                width = width or values.shape[1]
                if not values.size or values.shape[1] != width or not np.isfinite(values).all():
                    raise InputError(f"{row}: features must be finite, and of one width.")
                if corners.shape != (len(values), 4):
                    raise InputError(f"{row}: boxes must have 4 numbers for each region.")
                yield Record(key, values, corners, values.tobytes())


def _question(given: dict[str, Any], image: str, row: Row) -> Question | None:
    listed = given["answers"] if isinstance(given["answers"], list) else [given["answers"]]
    listed = listed[: given.get("answer_count")]
    if not any(answer and answer.strip() for answer in listed):
        return None
    if not (text := given["question"]).strip():
        raise InputError(f"{row}: a question is empty.")
    answers = tuple(answer or "" for answer in listed)
    consensus = str(given.get("multiple_choice_answer") or max(answers, key=answers.count))
    kind = str(given.get("answer_type")).lower()
    identity = str(given.get("question_id", ""))
    return Question(
        text,
        image,
        answers,
        consensus,
        kind if kind in ANSWER_TYPES else guess_answer_type(consensus),
        str(given.get("question_type") or guess_question_type(text)),
        int(identity) if identity.isdecimal() else identity or None,
    )
