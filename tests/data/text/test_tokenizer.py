import gzip
import unicodedata

import numpy as np
import pytest

from cvljax.data.text import TOKENIZERS, vocabulary_notes

NEW, OLD = TOKENIZERS["unicode"], TOKENIZERS["legacy"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("I can't (it\u2019s 3.5, well-made)...", "I ca n't ( it \u2019s 3.5 , well-made ) ..."),
        ("I ca n't -LRB- it 's '' so", "I ca n't -LRB- it 's '' so"),
        ("Mr. Dr, the U.S. list.<br />", "Mr. Dr , the U.S. list ."),
        ("कितने लड़के  हैं।", "कितने लड़के हैं ।"),
        ("فِيلْم، جيد؟", "فِيلْم ، جيد ؟"),
        ("cafe\u0301's", "cafe\u0301 's"),
        ("这部3D电影很好\uff0c看", "这 部 3D 电 影 很 好 \uff0c 看"),
        ("映画はカーだ", "映 画 は カ ー だ"),
        ("เรื่องนี้ดีมาก", "เรื่ อ ง นี้ ดี มา ก"),
        ("ស្រឡាញ់", "ស្រ ឡា ញ់"),
        ("좋은 영화", "좋은 영화"),
        ("good👍🏽👍", "good 👍🏽 👍"),
        ("a\u200bb c\u200cd", "a\u200b b c\u200cd"),
    ],
)
def test_any_script_is_split_into_pieces_that_recur(text, words):
    assert NEW.split(text) == words.split()


def test_no_character_is_lost_and_no_spelling_is_empty():
    letters, rng = (
        list("an't.-1 \n\xa0\xad\u0301\u200b\u200d\u200f好เก्👍\x1f"),
        np.random.default_rng(0),
    )
    for text in map("".join, rng.choice(letters, (500, 8))):
        assert "".join("".join(NEW.split(text)).split()) == "".join(text.split())
        assert all(NEW.spelling(word).strip() for word in NEW.split(text))


def test_forms_that_read_alike_share_a_spelling():
    forms = ["-LRB-", "``", "\u201d", "\u2019S", "and\\/or", "E\u0301te\u0301", "\u200fco\xadop"]
    assert list(map(NEW.spelling, forms)) == ["(", '"', '"', "'s", "and/or", "été", "coop"]
    assert NEW.spelling("\uff13\uff24") == "3d"


def test_a_question_keeps_its_marks_and_drops_its_punctuation():
    assert NEW.words("What's on the T-shirt?") == ["what", "'s", "on", "the", "t", "shirt"]
    boys, girls = NEW.words("कितने लड़के हैं?"), NEW.words("कितनी लड़की हैं?")
    assert [a == b for a, b in zip(boys, girls, strict=True)] == [False, False, True]
    assert NEW.words(unicodedata.normalize("NFD", "Có mấy người?")) == ["có", "mấy", "người"]


def test_the_legacy_tokenizer_is_that_of_the_stored_runs():
    assert OLD.words("Isn't it कितने 电影?") == ["isn", "t", "it", "क", "तन", "电影"]
    assert OLD.split("Isn't हैं। 电影👍") == ["Is", "n't", "हैं।", "电影👍"]
    assert OLD.spelling("E\u0301") == "e\u0301"


def test_english_is_split_as_it_was(shared):
    with gzip.open(shared("data/snli/original/train.tsv.gz"), "rt", encoding="utf-8") as file:
        text = file.read()
    assert NEW.split(text) == OLD.split(text)


def test_unknown_words_are_counted_and_an_empty_vocabulary_gets_a_warning():
    splits = {"train": "aaab", "test": "ac"}
    assert vocabulary_notes(splits, "a") == ["Unknown words are 25.0% of train, 50.0% of test."]
    assert "vocabulary is empty or nearly so" in vocabulary_notes(splits, "b")[1]
    assert len(vocabulary_notes({"train": ""}, "")) == 2
