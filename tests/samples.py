"""A small clean folder for every reader, with a task that reads it."""

import itertools
import json
import pickle
from collections.abc import Callable
from typing import NamedTuple

import h5py
import numpy as np
from PIL import Image

from cvljax import tasks
from cvljax.train._batches import load
from tests.files import write_images, write_mnist, write_tsv, write_vqa_cp
from tests.helpers import normal

NOUNS, VERBS = ("dog", "cat", "bird", "fish", "cow"), ("eats", "runs", "sings", "sleeps")
SENTENCES = list(itertools.product(("the", "a"), ("good", "bad"), NOUNS, VERBS))
TEXTS = [(" ".join(words), words[1]) for words in SENTENCES]
ARCS = ((3, "det"), (3, "amod"), (4, "nsubj"), (0, "root"))


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def vqa_features(root):
    write_vqa_cp(root)
    write_tsv(root / "features.tsv")


def vqa_images(root):
    write_vqa_cp(root)
    write_images(root / "train2014.zip")


def question_table(root):
    rows = (f"what is it,{NOUNS[i % 2]},image{i}.jpg.png" for i in range(30))
    write(root / "train.csv", ["question,answer,image_id", *rows])
    for i in range(30):
        Image.fromarray(noise(i, 6, 8, 3)).save(root / f"image{i}.jpg.png")


def daquar(root):
    for split, images in {"train": range(20), "test": range(20, 25)}.items():
        pairs = ((f"what is in image{i} in th eimage{i} ?", NOUNS[i % 2]) for i in images)
        write(root / f"qa.894.raw.{split}.txt", itertools.chain(*pairs))


def class_folders(root):
    for seed, (name, number) in enumerate(itertools.product(NOUNS[:3], range(8))):
        (root / name).mkdir(exist_ok=True)
        ending = ("png", "jpg", "png", "gif")[number % 4]
        Image.fromarray(noise(seed, 20, 24, 3)).save(root / name / f"{number}.{ending}")


def cifar(root):
    for seed, (name, count) in enumerate({"data_batch_1": 60, "test_batch": 10}.items()):
        records = noise(seed, count, 3073)
        records[:, 0] = np.arange(count) % 10
        (root / f"{name}.bin").write_bytes(records.tobytes())
    write(root / "batches.meta.txt", "jihgfedcba")


def texts(root):
    write(root / "reviews.csv", ["text,label", *map(",".join, TEXTS)])


def json_lines(root):
    write(root / "reviews.jsonl", (json.dumps({"text": t, "label": y}) for t, y in TEXTS))


def sst(root):
    def tree(article, quality, noun, verb):
        y = 4 if quality == "good" else 1
        return f"({y} (2 {article}) ({y} ({y} {quality}) (2 (2 {noun}) (2 {verb}))))"

    for start, split in enumerate(("train", "dev", "test")):
        write(root / f"{split}.txt", itertools.starmap(tree, SENTENCES[start::3]))


def pairs(root):
    write(root / "pairs.csv", ["premise,hypothesis,label", *(f"{t},a dog,{y}" for t, y in TEXTS)])


def definitions(root):
    write(root / "words.csv", ["word,definition", *(f"{t.split()[2]},{t}" for t, _ in TEXTS)])


def wordnet(root):
    line = "{:08} 05 n 01 {} 0 000 | {}"
    write(root / "data.noun", (line.format(i, t.split()[2], t) for i, (t, _) in enumerate(TEXTS)))


def treebank(root):
    word = "{}\t{}\t_\t_\t_\t_\t{}\t{}\t_\t_\n"
    blocks = ("".join(word.format(i + 1, w, *ARCS[i]) for i, w in enumerate(s)) for s in SENTENCES)
    write(root / "trees.conllu", blocks)


def vectors(root):
    words = sorted(set(itertools.chain(*SENTENCES)))
    rows = zip(words, normal(0, len(words), 4), strict=True)
    write(root / "vectors.txt", (" ".join([word, *map(str, row)]) for word, row in rows))


def edits(root):
    rows = (f"{y},a {y} {noun},{i}" for i, noun in enumerate(NOUNS) for y in ("good", "bad"))
    write(root / "test_paired.csv", ["sentiment,text,batch_id", *rows])


def features(root):
    np.save(root / "features.npy", normal(0, 200, 6))
    write(root / "labels.csv", ["label", *NOUNS * 40])


def vgg_features(root):
    for seed, split in enumerate(("train", "test")):
        (root / split).mkdir()
        with h5py.File(root / split / "ours_images_single_sm0.h5", "w") as file:
            file["dataset"] = normal(seed, 200, 6)
        concepts = pickle.dumps(np.array(NOUNS * 40))
        (root / split / "ours_images_single_sm0.objects").write_bytes(concepts)


def episodes(root):
    for i in range(10):
        np.save(root / f"e{i}.npy", noise(i, 3, 6, 8, 3))
    rows = (f"e{i},h{i // 2},where is the {NOUNS[i % 5]},forward left stop" for i in range(10))
    write(root / "episodes.csv", ["episode,house,question,actions", *rows])


class Sample(NamedTuple):
    write: Callable
    kind: str | None
    """For `prepare`."""
    task: type
    settings: dict
    setting: str | None = None
    """The setting that takes the folder, if it only goes with the sample `texts`."""

    def make(self, root):
        root.mkdir(parents=True, exist_ok=True)
        self.write(root)
        return root

    def beside(self, root, name):
        return SAMPLES[name].make(root.parent / f"{name}-beside")

    def arguments(self, root, **settings):
        """The task and its data."""
        settings = {**self.settings, **settings}
        if self.task is tasks.TreeDictionary:
            settings["glove"] = self.beside(root, "vectors")
        if self.setting:
            settings[self.setting], root = root, self.beside(root, "texts")
        return self.task.from_preset("quick", **settings), root

    def read(self, root):
        """All that a run would take from the folder."""
        data = load(*self.arguments(root))
        return data.fingerprint, data.info, {name: len(x) for name, x in data.splits.items()}


_SCRATCH, _GAME = {"encoder": "scratch", "image_size": 32}, {"game_size": 2, "held_out": 0.2}
SAMPLES = {
    each.write.__name__: each
    for each in (
        Sample(vqa_features, "vqa", tasks.VQA, {}),
        Sample(vqa_images, "vqa", tasks.VQA, _SCRATCH),
        Sample(question_table, "vqa", tasks.VQA, _SCRATCH),
        Sample(daquar, "vqa", tasks.VQA, {"blind": True, "method": "erm"}),
        Sample(class_folders, "images", tasks.ImageClassification, {"image_size": 16}),
        Sample(cifar, "images", tasks.ImageClassification, {}),
        Sample(write_mnist, "idx", tasks.BitVectorVAE, {}),
        Sample(texts, "texts", tasks.Sentiment, {}),
        Sample(json_lines, "texts", tasks.TreeSentiment, {}),
        Sample(sst, "texts", tasks.Sentiment, {"model": "tree-lstm"}),
        Sample(pairs, "pairs", tasks.TreeNLI, {}),
        Sample(definitions, "definitions", tasks.TreeDictionary, {}),
        Sample(wordnet, "definitions", tasks.TreeDictionary, {}),
        Sample(treebank, "treebank", tasks.Parse, {}),
        Sample(vectors, None, tasks.Sentiment, {}, "glove"),
        Sample(edits, "edits", tasks.Sentiment, {}, "edits"),
        Sample(features, "features", tasks.SignalGame, _GAME),
        Sample(vgg_features, "features", tasks.SignalGame, _GAME),
        Sample(episodes, "episodes", tasks.EQA, {"view_size": 16}),
    )
}
