"""The tasks on sentences, on a tiny language whose answers are known."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from cvljax import Mixture, train
from cvljax.cli import main
from cvljax.data._files import File
from cvljax.data.text import TOKENIZERS, TREEBANK
from cvljax.nn import TreeEncoding
from cvljax.report._trees import write_trees
from cvljax.tasks import Parse, TreeDictionary, TreeNLI, TreeSentiment
from cvljax.tasks.text._arrays import encode, parse_columns
from cvljax.tasks.text._input import Sentences
from cvljax.tasks.text._tree import METHODS
from cvljax.tasks.text._tree_nli import _judge
from cvljax.train import InputError
from cvljax.train._batches import Layout, load, make_batch
from cvljax.train._steps import Stepper, make_mesh
from tests import samples
from tests.helpers import close, normal
from tests.samples import NOUNS, TEXTS

SMALL = {"hidden": 8, "embedding": 4, "batch_size": 16, "buckets": 1, "learning_rate": 0.05}
SMALL |= {"steps": 60, "dropout": 0.0, "word_dropout": 0.0}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("language")
    samples.treebank(root)
    samples.vectors(root)
    contents = {
        "labelled.csv": ["text,label", *map(",".join, TEXTS)],
        "pairs.csv": [
            "premise,hypothesis,label",
            "a dog,a cat,-",
            *(f"{text},a dog,{label}" for text, label in TEXTS),
        ],
        "defined.csv": ["word,definition", *(f"{text.split()[2]},{text}" for text, _ in TEXTS)],
    }
    for name, lines in contents.items():
        samples.write(root / name, lines)
    return root


def fit(task, out, data):
    return train.fit(task, out, data=data, devices=1, verbose=False)["metrics"]


@pytest.mark.wide
@pytest.mark.parametrize("method", ["crf", pytest.param("sparsemap", marks=pytest.mark.wide)])
def test_the_parser_learns_writes_conllu_and_serves_the_other_tasks(
    files, tmp_path, capsys, method
):
    run, out = tmp_path / "parser", tmp_path / "out.conllu"
    found = fit(Parse(method=method, layers=1, **SMALL), run, files / "trees.conllu")
    assert found["test"]["accuracy"] == found["test"]["labelled_accuracy"] == 100
    blank = tmp_path / "blank.conllu"
    blank.write_text(re.sub(r"\t\d\t[a-z]+\t", "\t_\t_\t", (files / "trees.conllu").read_text()))
    assert main(["predict", str(run), "--file", str(blank), "--out", str(out)]) == 0
    assert out.read_text() == (files / "trees.conllu").read_text()

    from_run, from_file = (
        load(TreeSentiment(method="parsed", parses=source), files / "labelled.csv")
        for source in (run, files / "trees.conllu")
    )
    assert from_run.fingerprint == from_file.fingerprint
    assert from_run.splits["val"][np.arange(1)]["heads"].tolist() == [[[2, 2, 3, 3]]]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("task", "name", "query", "answer"),
    [
        (Parse(method="crf", **SMALL), "trees.conllu", {}, {"heads": [3, 3, 4, 0]}),
        (Parse(**SMALL), "trees.conllu", {}, {"heads": [3, 3, 4, 0]}),
        (TreeNLI(**SMALL), "pairs.csv", {"hypothesis": "a dog"}, {"label": "bad"}),
        (TreeDictionary(**SMALL), "defined.csv", {}, {"text": "a bad cow runs"}),
    ],
)
def test_every_task_predicts_and_explains(files, tmp_path, task, name, query, answer):
    fit(dataclasses.replace(task, glove=files / "vectors.txt"), tmp_path, files / name)
    query = {**query, "premise" if query else "text": "a bad cow runs"}
    (row,) = train.predict(type(task), tmp_path, **query)
    assert answer.items() <= row.items()
    assert "words" not in row or "cow" in row["words"]
    section = train.explain(type(task), tmp_path, tmp_path / "why.html", **query)[0]
    assert re.search(r"\d%.*\n  1 a +(\d◄|●)", section.listings["Trees"])
    if isinstance(task, TreeNLI):
        assert train.audit(TreeNLI, tmp_path).groups[0]["examples"] > 1


def test_attachment_is_scored_by_word(tmp_path):
    word = "{}\ta\t_\t_\t_\t_\t{}\tdep\t_\t_\n"
    chains = ("".join(word.format(i + 1, i) for i in range(size)) for size in (1, 4))
    (tmp_path / "a.conllu").write_text("\n".join(chains))
    task = Parse(method="crf", layers=1, **SMALL)
    info = {"words": [""], "tuned": 1, "embedding": 4, "labels": ["dep"]}
    examples = TREEBANK.reads(File(tmp_path / "a.conllu"), TOKENIZERS["unicode"])
    model, batch = (
        task.build(info, nnx.Rngs(0)),
        encode(task, examples, info, parse_columns)[np.arange(2)],
    )
    # The first word heads all, which is right for one word of one, and for two of four.
    model.arcs = lambda states: jnp.zeros((2, 4, 4)).at[:, 0].set(1)
    metrics = jax.jit(lambda: task.evaluate(model, batch, None).metrics)()
    assert np.average(metrics["accuracy"][0], weights=metrics["accuracy"][1]) == 60


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ndull, plot\n"),
        ("a.txt", "(1 (1 (1 dull) (2 ,)) (2 plot))"),
        ("a.csv", 'label,text\n0,"dull, plot"'),
        ("a.jsonl", '{"description": "dull, plot"}'),
    ],
)
def test_predict_reads_the_sentences_alone_from_a_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (example,) = Sentences(file=tmp_path / name).examples(TreeSentiment())
    assert example.text == "dull , plot"
    assert example.sentences[0].written == ("dull , plot" if "(" in text else "dull, plot")


@pytest.mark.wide
def test_latent_trees_from_training_to_an_explanation(files, tmp_path, capsys):
    run, task = str(tmp_path / "run"), TreeSentiment(glove=files / "vectors.txt", **SMALL)
    found = fit(task, run, files / "labelled.csv")["test"]
    assert found["accuracy"] == 100
    assert 1 <= found["trees_over_1_percent"] <= found["decoder_calls"] <= 11
    page = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "stopped_early" in page
    assert "inexact_gradient" in page

    assert main(["predict", run, "--text", "A good yak sings", "the BAD cat eats", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)[1]["label"] == "bad"
    assert "unknown word: yak." in printed.err

    asked = [
        "--text",
        "A good dog sings",
        "the BAD cat eats",
        "--parses",
        str(files / "trees.conllu"),
    ]
    assert main(["explain", run, *asked, "--out", str(tmp_path / "why.svg")]) == 0
    printed = capsys.readouterr().out
    assert "label: good" in printed
    assert printed.count("parser") == 2
    assert "BAD" in ElementTree.parse(tmp_path / "why-2.svg").getroot().itertext()

    for flags, message in [
        (["--text", " "], "sentence 1: the sentence is empty"),
        (["--text", "so " * 257], "257 words, and the limit is 256"),
        (["--text", "so", "--temperature", "0"], "temperature must be positive"),
        ([], "either --text or --file"),
    ]:
        assert main(["predict", run, *flags]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.wide
def test_the_dictionary_ranks_as_numpy_does(files, tmp_path, capsys):
    rows = (f"{noun},a good {noun} eats\n" for noun in (*NOUNS, "unicorn"))
    (tmp_path / "own.csv").write_text("".join(["word,description\n", *rows]))
    settings = {"glove": files / "vectors.txt", "descriptions": tmp_path / "own.csv", **SMALL}
    task, run = TreeDictionary(method="flat", **settings), tmp_path / "run"
    found, data = fit(task, run, files / "defined.csv"), load(task, files / "defined.csv")
    assert found["seen"]["rank_median"] == 0
    assert "Of 6 descriptions examples, 1 are left out" in " ".join(data.notes)
    assert len(data.splits["train"]) == 3 * 15
    labels = [set(data.splits[name].by_example["label"]) for name in ("train", "val", "test")]
    assert sorted(map(len, labels)) == [1, 1, 3]
    assert len(set.union(*labels)) == 5

    targets, batch = data.initial["head.targets"], data.splits["test"][np.arange(16)]
    means = data.initial["encoder.words.fixed"][batch["words"][:, 0]].mean(1)
    scores = means @ (targets / np.linalg.norm(targets, axis=1, keepdims=True)).T
    ranks = np.sort((scores > scores[np.arange(16), batch["label"], None]).sum(1))
    assert (found["test"]["mean_vector_rank_median"], found["test"]["mean_vector_rank_p90"]) == (
        ranks[7],
        ranks[14],
    )
    train.evaluate(TreeDictionary, run, devices=1)
    assert "not the data" not in capsys.readouterr().err


def test_nli_sums_over_every_pair_of_trees(files):
    task = TreeNLI(**SMALL)
    data = load(task, files / "pairs.csv")
    assert "1 are left out: each has no agreed label" in " ".join(data.notes)
    model, roots = task.build(data.info, nnx.Rngs(0)), jnp.asarray(normal(0, 2, 2, 3, 8))
    probs = jnp.array([[[0.5, 0.5, 0], [0.2, 0.3, 0.5]], [[0, 1, 0], [0.9, 0, 0.1]]])

    def ours(probs, roots):
        encoding = TreeEncoding(Mixture(probs, None, None, None), roots)
        return _judge(model, {"label": jnp.array([1, 1])}, encoding, True).loss.sum()

    def dense(probs, roots):
        pairs = jnp.broadcast_arrays(roots[:, 0, :, None], roots[:, 1, None, :])
        return -jnp.einsum("bi,bj,bij->", probs[:, 0], probs[:, 1], model.head(*pairs)[..., 1])

    found, wanted = (jax.jit(jax.value_and_grad(f, (0, 1)))(probs, roots) for f in (ours, dense))
    close(found, (wanted[0], (wanted[1][0] * (probs > 0), wanted[1][1])), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "heads"), [("left-to-right", [1, 2, 2, -1]), ("flat", [0, 1, 2, -1])]
)
def test_the_fixed_trees(files, method, heads):
    task = TreeSentiment(method=method, **SMALL)
    encoder = task.build(load(task, files / "labelled.csv").info, nnx.Rngs(0)).encoder
    trees = METHODS[task.method].make(task)(
        encoder, jnp.zeros((1, 4, 8)), {"lengths": jnp.array([3])}
    )
    assert trees.outcomes.tolist() == [[heads]]


@pytest.mark.wide
@pytest.mark.four_devices
@pytest.mark.parametrize(
    ("task", "name"),
    [
        (TreeNLI(), "pairs.csv"),
        (TreeSentiment(frozen_scorer=True), "labelled.csv"),
        (TreeSentiment(method="argmax"), "labelled.csv"),
        (Parse(layers=1), "trees.conllu"),
    ],
)
def test_devices_change_nothing_and_only_sparsemap_trains_the_scorer(files, task, name):
    task = dataclasses.replace(task, hidden=8)
    data, found = load(task, files / name), []
    for devices, size in ((1, 10), (4, 12)):
        stepper = Stepper(task, data.info, make_mesh(devices))
        batch = make_batch(data.splits["train"], np.arange(10), Layout(size))
        arguments = stepper.initial_state(0), stepper.key(0, "training"), batch
        found.append(jax.device_get(jax.jit(stepper.gradients)(*arguments)))
    close(found[1], found[0], atol=1e-4, rtol=1e-4)
    scorer = (
        found[0][0]["arcs"]
        if isinstance(task, Parse)
        else found[0][0]["encoder"]["trees"]["scorer"]
    )
    assert any(map(np.any, jax.tree.leaves(scorer))) != isinstance(task, TreeSentiment)


def test_nothing_is_cut_or_guessed_silently(files, tmp_path):
    table = "text,label\nfine,a\ndull,b\n"
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.csv").write_text(f"{table}{'so ' * 70},a\n")
    data = load(TreeSentiment(), tmp_path)
    assert "1 are left out: each has more words than --max-words, 64" in " ".join(data.notes)
    assert "3 test examples are in the training split too." in data.notes
    assert data.splits["test"].lengths.max() == 70
    for row, message in [("so " * 257 + ",a", "257 words"), ("odd,c", "label 'c' is not among")]:
        (tmp_path / "test.csv").write_text(table + row)
        with pytest.raises(InputError, match=f"test.csv, line 4: .*{message}"):
            load(TreeSentiment(), tmp_path)
    (tmp_path / "a.conllu").write_text(
        (files / "trees.conllu").read_text().replace("3\tdet", "0\tdet")
    )
    for task, path, message in [
        (Parse(), tmp_path, "line 1: 2 words have head 0"),
        (Parse(), None, "needs --data, a folder with a treebank"),
        (TreeDictionary(), files / "defined.csv", "needs --glove"),
        (TreeNLI(method="parsed"), files / "pairs.csv", "has no parses. Give --parses"),
    ]:
        with pytest.raises(InputError, match=message):
            load(task, path)


def test_trees_in_the_terminal():
    trees = [("60%", [1, 1, 1]), ("40%", [2, 0, 2])]
    assert write_trees(["dog", "on", "wheels"], trees).splitlines() == [
        "            60%    40%",
        "  1 dog       2◄┐    3◄┬┐",
        "  2 on         ●┤    1◄┘│",
        "  3 wheels    2◄┘     ●─┘",
    ]
