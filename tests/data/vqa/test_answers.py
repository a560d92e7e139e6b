import numpy as np
import pytest

from cvljax.data.text import TOKENIZERS
from cvljax.data.vqa._answers import accuracy, normalize
from cvljax.data.vqa._question import Question
from cvljax.data.vqa._vocabulary import encode, list_answers, list_words


def test_accuracy_leaves_each_answer_out():
    scores = [accuracy("cat", ["cat"] * n + ["dog"] * (10 - n)) for n in range(11)]
    assert scores == pytest.approx([0, 0.3, 0.6, 0.9, *[1] * 7])


def test_accuracy_matches_the_definition_for_any_number_of_answers():
    rng = np.random.default_rng(0)
    for size in rng.integers(2, 14, 50):
        answers = rng.choice(["x", "y", "z"], size).tolist()
        others = [answers[:i] + answers[i + 1 :] for i in range(size)]
        expected = np.mean([min(1, rest.count("x") / 3) for rest in others])
        assert accuracy("x", answers) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("raw", "normal"),
    [
        ("The Two dogs.", "2 dogs"),
        ("1,000", "1000"),
        ("2.5", "2.5"),
        ("t-shirt", "t shirt"),
        ("red, white/blue", "red white blue"),
        ("dont\tknow\n", "don't know"),
        ("none", "0"),
    ],
)
def test_normalisation(raw, normal):
    assert normalize(raw) == normal


def test_unanimous_answers_are_not_normalised():
    assert accuracy("two", ["2"] * 10) == 0
    assert accuracy("two", ["2"] * 9 + ["3"]) == 1


def test_a_single_answer_is_an_exact_match_of_sets():
    assert accuracy("Table,chair", ["chair, table"]) == 1
    assert accuracy("chair", ["chair, table"]) == 0


def test_numbers_compare_by_their_value():
    for one, other in [("2", "2.0"), ("1,000", "1000"), ("2.50", "2.5"), ("1,2", "2, 1.0")]:
        assert accuracy(one, [other]) == 1
    for one, other in [("1,000", "1,000,000"), ("1,000", "1"), ("20", "2.0"), ("1,001", "1")]:
        assert accuracy(one, [other]) == 0


def test_encoding_gives_every_listed_answer_its_official_credit():
    groups = [("2",) * 7 + ("two", "3", "3"), ("3",) * 10, ("b, c",), ("c,b",), ("rare",)]
    questions = [Question("How many?", "1", answers, answers[0], "other", "") for answers in groups]
    answers = list_answers(questions[:4], 1)
    assert answers == ["2", "3", "b, c"]
    arrays = encode(
        questions,
        list_words([q.text for q in questions], 1, TOKENIZERS["unicode"]),
        answers,
        3,
        TOKENIZERS["unicode"],
    )
    assert arrays["tokens"][0].tolist() == [2, 3, 0]
    credit = np.zeros((5, 3))
    np.add.at(credit, (np.arange(5)[:, None], arrays["answers"]), arrays["scores"])
    np.testing.assert_allclose(credit, [[1, 0.6, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0]])
