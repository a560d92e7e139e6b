"""The public data sets: where each is published, and which reader it needs."""

from collections.abc import Mapping
from typing import NamedTuple


class Source(NamedTuple):
    address: str
    sha256: str | None = None
    """Only where tensorflow-datasets 4.9.10 records one for the same address."""

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]


class Entry(NamedTuple):
    kind: str | None
    """`None` for files that go with another data set."""
    sources: tuple[Source, ...]
    advice: str = ""
    """What to do if the files cannot be had."""


def _at(kind: str | None, base: str, *names: str | tuple[str, str]) -> Entry:
    pairs = ((name, None) if isinstance(name, str) else name for name in names)
    return Entry(kind, tuple(Source(f"{base}/{name}", digest) for name, digest in pairs))


_GITHUB = "https://raw.githubusercontent.com"
_WITHOUT_VQA_CP = (
    "Users report that this server is gone, so repeating may not help. If you have a copy, put it "
    "in that folder or name its server with --mirror. Otherwise run `cvljax download vqa-v2` and "
    "`cvljax split data/vqa-v2 --out data/vqa-cp`. That split has changing priors too, but is not "
    "the published one, so its scores are not comparable."
)
_WITHOUT_BOTTOM_UP = (
    "Users report that this address is gone, so repeating may not help. LXMERT publishes features "
    "of the same kind, train2014_obj36.zip and val2014_obj36.zip: see "
    "https://github.com/airsplay/lxmert, and give their folder as --images. Or run "
    "`cvljax download coco` and use --images data/coco, which a pretrained ResNet encodes."
)

CATALOGUE: Mapping[str, Entry] = {
    "mnist": _at(
        "idx",
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        (
            "t10k-images-idx3-ubyte.gz",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        ),
        (
            "t10k-labels-idx1-ubyte.gz",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        (
            "train-images-idx3-ubyte.gz",
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        ),
        (
            "train-labels-idx1-ubyte.gz",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        ),
    ),
    "fashion-mnist": _at(
        "idx",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        (
            "t10k-images-idx3-ubyte.gz",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        ),
        (
            "t10k-labels-idx1-ubyte.gz",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        (
            "train-images-idx3-ubyte.gz",
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        ),
        (
            "train-labels-idx1-ubyte.gz",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        ),
    ),
    "cifar10": _at(
        "images",
        "https://www.cs.toronto.edu/~kriz",
        (
            "cifar-10-binary.tar.gz",
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ),
    "cifar100": _at(
        "images",
        "https://www.cs.toronto.edu/~kriz",
        (
            "cifar-100-binary.tar.gz",
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
    ),
    "snli": _at(
        "pairs",
        "https://nlp.stanford.edu/projects/snli",
        ("snli_1.0.zip", "afb3d70a5af5d8de0d9d81e2637e0fb8c22d1235c2749d83125ca43dab0dbd3e"),
    ),
    "coco": _at(
        None,
        "http://images.cocodataset.org/zips",
        ("train2014.zip", "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
        ("val2014.zip", "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
    ),
    "sst": _at("texts", "https://nlp.stanford.edu/sentiment", "trainDevTestTrees_PTB.zip"),
    "imdb-cad": _at(
        "edits",
        f"{_GITHUB}/acmi-lab/counterfactually-augmented-data/master/sentiment/combined/paired",
        "dev_paired.tsv",
        "test_paired.tsv",
    ),
    "sick": _at(
        "pairs",
        "https://alt.qcri.org/semeval2014/task1/data/uploads",
        *(f"sick_{part}.zip" for part in ("train", "trial", "test_annotated")),
    ),
    "wordnet": _at("definitions", "https://wordnetcode.princeton.edu/3.0", "WNdb-3.0.tar.gz"),
    "ud-ewt": _at(
        "treebank",
        f"{_GITHUB}/UniversalDependencies/UD_English-EWT/r2.16",
        *(f"en_ewt-ud-{split}.conllu" for split in ("train", "dev", "test")),
    ),
    "glove": _at(None, "https://nlp.stanford.edu/data", "glove.6B.zip"),
    "daquar": _at(
        "vqa",
        "https://datasets.d2.mpi-inf.mpg.de/mateusz14visual-turing",
        "qa.894.raw.train.txt",
        "qa.894.raw.test.txt",
        "nyu_depth_images.tar",
    ),
    "vqa-v2": _at(
        "vqa",
        "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa",
        *(f"v2_{a}_{b}_mscoco.zip" for a in ("Questions", "Annotations") for b in ("Train", "Val")),
    ),
    "vqa-cp-v2": _at(
        "vqa",
        "https://computing.ece.vt.edu/~aish/vqacp",
        *(
            f"vqacp_v2_{a}_{b}.json"
            for a in ("train", "test")
            for b in ("questions", "annotations")
        ),
    )._replace(advice=_WITHOUT_VQA_CP),
    "bottom-up": _at(
        None, "https://storage.googleapis.com/up-down-attention", "trainval_36.zip"
    )._replace(advice=_WITHOUT_BOTTOM_UP),
}
