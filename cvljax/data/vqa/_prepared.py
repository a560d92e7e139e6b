"""Questions about images, to and from TFDS. We write one record for each image."""

import collections
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from cvljax._io.errors import InputError
from cvljax.data._reading import Reading
from cvljax.data._tfds.prepared import Content, Feature, Kind, Prepared, Row, StoredImage, library
from cvljax.data.images import (
    ImageIndex,
    Record,
    Source,
    cached_regions,
    encode_image,
    image_feature,
)
from cvljax.data.vqa._features import as_record, find_features
from cvljax.data.vqa._images import Images, find_images, name_images
from cvljax.data.vqa._question import Question, Splits, answered
from cvljax.data.vqa._splits import pooled, read_files
from cvljax.data.vqa._table import OTHER_SPLITS

_TEXTS = ("question", "multiple_choice_answer", "answer_type", "question_type", "question_id")
_NUMBERS = ("position", "answer_count")
_MORE = "further_columns"
"""A JSON object."""


def convert(reading: Reading) -> Content:
    reading.skip(find_features(reading), "its region features are not needed")
    splits, kinds = read_files(reading, {}), library().features
    images = find_images(reading.images or reading)
    needed = bool(images.known) or reading.images is not None
    splits, found = name_images(reading, splits, images, needed=needed)
    about = {name: kinds.Text() for name in _TEXTS}
    # Without TensorFlow, TFDS cannot store lists of different lengths within a list.
    most = max(len(question.answers) for question in pooled(splits))
    about["answers"] = kinds.Tensor(shape=(most,), dtype=np.str_)
    about |= dict.fromkeys(_NUMBERS, np.int64)
    if any(question.more for question in pooled(splits)):
        about[_MORE] = kinds.Text()
    features = {"image_id": kinds.Text(), "questions": kinds.Sequence(about)}
    if (regions := images.regions) is not None:
        for name, width in {"features": regions.width, "boxes": 4}.items():
            features[name] = kinds.Tensor(shape=(None, width), dtype=np.float32, encoding="bytes")
    elif needed:
        features["image"] = image_feature()
    else:
        reading.notes.append("There are no images, so a run on this set needs --images or --blind.")

    def examples(questions: list[Question]) -> Iterator[dict[str, Any]]:
        by_image = collections.defaultdict(list)
        for position, q in enumerate(questions):
            identity = "" if q.identity is None else str(q.identity)
            texts = q.text, q.consensus, q.answer_type, q.question_type, identity
            values = {**dict(zip(_TEXTS, texts, strict=True)), "position": position}
            values |= {_MORE: json.dumps(q.more)} if _MORE in about else {}
            answers = [*q.answers, *[""] * (most - len(q.answers))]
            by_image[q.image].append({**values, "answers": answers, "answer_count": len(q.answers)})
        for key, own in by_image.items():
            example: dict[str, Any] = {"image_id": key, "questions": own}
            if regions is not None:
                rows = regions.rows(found[key])
                example |= {"features": regions.features[rows], "boxes": regions.boxes[rows]}
            elif needed:
                example["image"] = encode_image(found[key])
            yield example

    return Content(features, {name: examples(each) for name, each in splits.items()})


class PreparedQuestions:
    """A set with one question in each record, or with a sequence of them."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared, self._splits = prepared, prepared.splits(*OTHER_SPLITS)
        self._image = prepared.find(("image", "*"), ("image",))
        self._features = prepared.find(("features",), ("float",), 2)
        self.keys: set[str] = set()
        """Those of the images of the questions that have been read, if `convert` wrote them."""
        self._id = prepared.find(("image_id", "file_name"), ("text", "integer"))

    def _rows(self) -> Iterator[tuple[str, str, Row]]:
        """Each record, after its split and its image's name."""
        for split, shards in self._splits.items():
            for row in shards:
                if self._id is None and (seen := self._image or self._features):
                    key = hashlib.sha256(bytes(row.get(seen))).hexdigest()[:16]
                else:
                    key = row.get(
                        self._id or self._prepared.need(("image_id",), ("text", "integer"))
                    )
                yield split, str(key), row

    def questions(self, reading: Reading) -> Splits:
        prepared = self._prepared
        text = prepared.need(("question",), ("text",), 0, 1)
        ranks = text.rank, text.rank + 1
        columns = {"answers": prepared.need(("answers", "answer"), ("text", "class"), *ranks)}
        for name in (*_TEXTS, _MORE, *_NUMBERS):
            kinds: list[Kind] = ["integer"] if name in _NUMBERS else ["text", "class", "integer"]
            if feature := prepared.find((name,), kinds, text.rank):
                columns[name] = feature
        found = collections.defaultdict(list)
        for split, image, row in self._rows():
            self.keys.update([image] if prepared.format else ())
            values = [row.get(each) if text.rank else [row.get(each)] for each in columns.values()]
            if len(set(map(len, values))) > 1:
                raise InputError(f"{row}: {', '.join(columns)} must be equally long.")
            for cells in zip(*values, strict=True):
                given = dict(zip(columns, cells, strict=True))
                if question := _question(given, image, row):
                    found[split].append((given.get("position", 0), question))
                else:
                    reading.drop(str(row), "it has no answer")
        if not found:
            raise InputError(f"{prepared.folder} has no question with an answer.")
        return {
            s: [q for _, q in sorted(each, key=lambda pair: pair[0])] for s, each in found.items()
        }

    def pictures(self) -> dict[str, Source]:
        if (image := self._image) is None:
            return {}
        return {key: StoredImage(row.shards, row.index, image) for _, key, row in self._rows()}

    def images(self) -> Images:
        if (features := self._features) is None:
            return Images(ImageIndex(self.pictures()))
        stamps = [shards.stamp for shards in self._splits.values()]
        regions = cached_regions(["prepared", *stamps], lambda: self._records(features))
        return Images(ImageIndex(regions.index), regions)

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
                yield as_record(key, values, corners)


def _question(given: dict[str, Any], image: str, row: Row) -> Question | None:
    listed = given["answers"] if isinstance(given["answers"], list) else [given["answers"]]
    listed = listed[: given.get("answer_count")]
    if not any(answer and answer.strip() for answer in listed):
        return None
    if not (text := given["question"]).strip():
        raise InputError(f"{row}: a question is empty.")
    identity = str(given.get("question_id", ""))
    try:
        more = {name: str(x) for name, x in json.loads(given.get(_MORE, "{}")).items()}
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{row}: {_MORE} is not a JSON object.") from None
    return answered(
        text,
        image,
        [answer or "" for answer in listed],
        consensus=str(given.get("multiple_choice_answer") or ""),
        answer_type=str(given.get("answer_type")).lower(),
        question_type=str(given.get("question_type") or ""),
    )._replace(identity=int(identity) if identity.isdecimal() else identity or None, more=more)
