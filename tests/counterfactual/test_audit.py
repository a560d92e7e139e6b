"""The audit's figures and verdicts."""

import jax
import numpy as np
import pytest
from scipy import stats

from cvljax import counterfactual as cf
from cvljax.counterfactual._audit.intervals import Difference, Share

KEY = jax.random.key(0)


def by_image(answers, labels, types=None, images=None, **options):
    """The findings on a model that says `answers(question, image)`, of their row numbers."""
    rows = np.arange(len(labels if labels is not None else images))
    inputs = {"question": rows, "image": rows if images is None else images}
    found = cf.audit(
        lambda x: answers(*x.values()), inputs, types, labels=labels, key=KEY, **options
    )
    return [each for each in found if each.replaced == "image"]


def test_a_perfect_counter_of_skewed_counts_is_not_flagged():
    counts = np.random.default_rng(0).geometric(0.45, 1000)
    [labelled] = by_image(lambda q, i: counts[i], counts)
    [blind] = by_image(lambda q, i: counts[i], None, images=np.arange(1000))
    assert (labelled.verdict, blind.verdict) == ("none found", "too little data")
    assert blind.accuracy is None
    agree = (np.equal.outer(counts, counts).sum() - 1000) / (1000 * 999)
    assert blind.chance == pytest.approx(agree, abs=0.01)
    assert blind.survived.low < agree < blind.survived.high


@pytest.mark.parametrize("size", [300, 305])
def test_a_model_that_is_as_accurate_with_other_images_is_flagged(size):
    """Its answers change with the image and favour none, but are unrelated to the truth."""
    truth, noise = np.random.default_rng(0).integers(3, size=(2, size))
    [found] = by_image(lambda q, i: noise[i], truth)
    assert found.verdict == "shortcut"
    assert "hardly helps" in found.reason
    assert found.contribution.low < 0 < found.contribution.high


def test_the_figures_are_those_of_direct_counting():
    rng = np.random.default_rng(1)
    truth, guessed = rng.choice(3, 600, p=[0.6, 0.3, 0.1]), rng.random(600) < 0.4
    said = np.where(guessed, 0, truth)
    [found] = by_image(lambda q, i: np.where(guessed[q], 0, truth[i]), truth, partners=16)
    assert (found.verdict, found.commonest, found.favourite) == ("shortcut", 0, 0)
    assert found.accuracy.value == pytest.approx(np.mean(said == truth))
    assert (found.accuracy_common.value, found.accuracy_common.examples) == (1, (truth == 0).sum())
    assert found.accuracy_rare.value == pytest.approx(np.mean(~guessed[truth > 0]))
    assert found.lean.value == pytest.approx(np.mean(guessed[truth > 0]))
    all_pairs = np.where(guessed[:, None], 0, truth[None]) == truth[:, None]
    assert found.accuracy_replaced.value == pytest.approx(all_pairs.mean(), abs=0.02)
    assert found.contribution.value == pytest.approx(
        found.accuracy.value - found.accuracy_replaced.value
    )


def test_each_group_gets_its_own_of_the_three_verdicts():
    truth = np.random.default_rng(0).integers(2, size=415)
    sites = np.repeat(["sound", "guessed", "small"], [250, 150, 15])
    found = by_image(lambda q, i: np.where(sites[q] == "sound", truth[i], 1), truth, sites)
    assert [(f.type, f.examples, f.verdict, f.flagged) for f in found] == [
        ("sound", 250, "none found", False),
        ("guessed", 150, "shortcut", True),
        ("small", 15, "too little data", False),
    ]


def test_many_questions_about_few_images_are_too_little_data():
    images = np.arange(400) % 5
    [found] = by_image(lambda q, i: 0 * q, images % 2, images=images)
    assert found.verdict == "too little data"
    assert "400 in 5" in found.reason


def test_many_groups_raise_no_more_false_alarms():
    def flags(seed):
        rng = np.random.default_rng(seed)
        truth = rng.integers(2, size=1000)
        seen = truth ^ (rng.random(1000) < 0.2)
        found = by_image(lambda q, i: seen[i], truth, np.arange(1000) % 25, partners=1)
        return any(each.flagged for each in found)

    assert sum(map(flags, range(30))) <= 3


def test_without_labels_only_an_ignored_image_is_flagged():
    inputs = {"question": np.arange(600) % 200, "image": np.arange(600)}
    ignoring, half = (
        cf.audit(predict, inputs, key=KEY)[1]
        for predict in (
            lambda x: x["question"],
            lambda x: np.where(x["question"] % 2, x["question"], x["image"] % 199),
        )
    )
    assert (ignoring.verdict, ignoring.survival) == ("shortcut", 1)
    assert half.verdict == "too little data"
    assert half.survival == pytest.approx(0.5, abs=0.02)


def test_a_replacement_always_differs_and_a_finding_unpacks_to_seven():
    question, image = np.arange(301) % 3, np.random.default_rng(0).integers(2, size=301)
    types = np.array(["guessed", "seen", "seen"])[question]
    findings = cf.audit(
        lambda x: np.where(x["question"] == 0, 7, x["image"]),
        {"image": image, "question": question},
        types,
        key=KEY,
        batch=64,
    )
    survival = {f.type: f.survival for f in findings if f.replaced == "image"}
    assert survival == {"seen": 0, "guessed": 1}
    group, replaced, examples, _, _, _, _ = findings[0]
    assert (group, replaced, examples) == ("seen", "image", 200)


def test_either_of_a_pair_of_texts_can_be_the_ignored_one():
    rng = np.random.default_rng(0)
    topics, claims = rng.integers(2, size=(2, 300))
    inputs = {
        "premise": [f"{topic} premise {row}" for row, topic in enumerate(topics)],
        "hypothesis": [f"{claim} hypothesis {row}" for row, claim in enumerate(claims)],
    }
    labels = np.where(topics == claims, "Entailment", "Contradiction")

    def reads(x):
        pairs = zip(x["premise"], x["hypothesis"], strict=True)
        return ["entailment " if p[0] == h[0] else "contradiction" for p, h in pairs]

    def skims(x):
        return ["entailment" if h[0] == "1" else "contradiction" for h in x["hypothesis"]]

    sound, skimming = (cf.audit(f, inputs, labels=labels, key=KEY) for f in (reads, skims))
    assert [(f.accuracy.value, f.verdict) for f in sound] == [(1, "none found")] * 2
    assert (skimming[0].replaced, skimming[0].verdict) == ("premise", "shortcut")


def test_independent_examples_get_wilsons_interval():
    values = np.random.default_rng(0).random(2000) < 0.9
    found = Share(values.astype(float), np.arange(2000)).estimate()
    expected = stats.binomtest(int(values.sum()), 2000).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("per_image", [1, 10])
def test_intervals_cover_the_truth_when_questions_share_an_image(per_image):
    rng, images = np.random.default_rng(0), np.arange(400) // per_image
    covered = np.zeros(2)
    for _ in range(400):
        skill = rng.beta(0.6, 0.2, 400)[images]
        one, other = (Share(1.0 * (rng.random(400) < p), images) for p in (skill, 1 - skill))
        share, gap = one.estimate(), Difference(one, other, 400).estimate()
        covered += share.low <= 0.75 <= share.high, gap.low <= 0.5 <= gap.high
    assert ((covered / 400 > 0.92) & (covered / 400 < 0.99)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": ["a"] * 29}, "30 inputs and 29 types"),
        ({"labels": [1] * 29}, "30 inputs and 29 labels"),
        ({"labels": [1] * 29 + [None]}, r"labels\[29\] is None"),
        ({"labels": [np.nan] * 30}, r"labels\[0\] is nan"),
        ({"needs": ["picture"]}, "needs must name"),
        ({"budget": 1}, "budget"),
        ({"tolerance": 1}, "tolerance"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_asked(options, message):
    with pytest.raises(ValueError, match=message):
        cf.audit(pytest.fail, {"image": np.arange(30)}, key=KEY, **options)
