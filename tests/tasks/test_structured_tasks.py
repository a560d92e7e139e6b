"""The parser's labelled arcs and valency, and inference with structured attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from cvljax import train
from cvljax.tasks import AttentionNLI, Parse
from cvljax.tasks.text import _attention_nli
from cvljax.tasks.text._valency import valency_roles, within_budgets
from tests import samples
from tests.cases import CASES
from tests.helpers import close, normal
from tests.tasks.test_tree_tasks import SMALL, fit


def test_every_arc_s_relations_are_scored_as_a_given_arc_s_are():
    info = {"words": [""], "tuned": 1, "embedding": 4, "labels": ["a", "b", "c"]}
    model, states = Parse(labelled_arcs=True, **SMALL).build(info, nnx.Rngs(0)), normal(0, 1, 3, 8)
    model.relations.layers[0].bias[...] = jnp.asarray(normal(1, 4))
    heads, logits = np.array([1, 1, 0]), model.name_every_arc(states)
    close(logits[0, heads, np.arange(3)], model.name_arcs(states, heads[None])[0], atol=1e-5)


def test_a_subtype_counts_against_its_type_s_budget():
    labels = ["root", "nsubj", "nsubj:pass", "OBL", "obl:tmod"]
    assert valency_roles(["obl=2", "NSUBJ", "obl:tmod"], labels) == (0, 2, 2, 1, 3)
    with pytest.raises(train.InputError, match="names subj, but the relations are root"):
        valency_roles(["subj"], labels)
    with pytest.raises(train.InputError, match="RELATION=COUNT"):
        Parse(valency=("obj=one",))


@pytest.mark.wide
def test_the_best_tree_keeps_its_budgets():
    scores = normal(0, 64, 3, 3, 2) + np.float32([0, 2])
    found = jax.jit(within_budgets, static_argnums=2)(scores, np.full(64, 3), (1,))
    trees, parts = CASES["labelled"].listed(3)
    kept = (parts.reshape(-1, 3, 3, 2)[..., 1] * (1 - np.eye(3))).sum(2).max(1) <= 1
    totals = scores.reshape(64, -1) @ parts.T
    chosen = np.array([trees.tolist().index(tree) for tree in found.tolist()])
    assert kept[chosen].all()
    assert (~kept[totals.argmax(1)]).sum() > 10
    assert np.mean(chosen == np.where(kept, totals, -np.inf).argmax(1)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"labelled_arcs": True}, {"method": "crf", "valency": ("nsubj",)}], ids=str
)
def test_the_parser_learns_and_explains(tmp_path, settings):
    samples.treebank(tmp_path)
    found = fit(
        Parse(layers=1, **SMALL, **settings), run := tmp_path / "run", tmp_path / "trees.conllu"
    )
    assert found["test"]["labelled_accuracy"] == 100
    (row,) = train.predict(Parse, run, text="a bad cow runs")
    assert (row["heads"], row["relations"][2]) == ([3, 3, 4, 0], "nsubj")
    section = train.explain(Parse, run, tmp_path / "why.html", text="a bad cow runs")[0]
    assert "%" in section.listings["Trees"]


@pytest.mark.wide
@pytest.mark.parametrize("method", AttentionNLI.methods)
def test_attention_links_words_that_match_and_no_padding(method):
    scores, real = 40 * np.eye(4, k=1)[None] - 20, np.arange(4) < np.array([[[2], [3]]])
    weights, _ = _attention_nli.METHODS[method].make(AttentionNLI())(jnp.asarray(scores), real)
    assert weights[0, 0, :2].argmax(-1).tolist() == [0 if method == "alignment" else 1, 2]
    close(weights[0, 0, :2].sum(-1), [1, 1])
    assert not weights[0, 0, :, 3].any()
    assert not weights[0, 1, :, 2:].any()


@pytest.mark.slow
def test_inference_learns_and_predicts(tmp_path):
    rows = (f"{text},a dog,{label}" for text, label in samples.TEXTS)
    samples.write(data := tmp_path / "pairs.csv", ["premise,hypothesis,label", *rows])
    run = tmp_path / "run"
    assert fit(AttentionNLI(**SMALL), run, data)["test"]["accuracy"] == 100
    (row,) = train.predict(AttentionNLI, run, premise="a bad cow runs", hypothesis="a dog")
    assert row["label"] == "bad"
    assert train.audit(AttentionNLI, run).groups[0]["examples"] > 1
