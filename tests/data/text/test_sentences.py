import itertools
import json

import numpy as np
import pytest

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data._padded import choose_widths
from cvljax.data.text import DEFINITIONS, PAIRS, SENTIMENT, TREEBANK, read_corpus, read_trees
from cvljax.data.text._conllu import new_block, read_blocks
from cvljax.data.text._parses import match_parses
from cvljax.data.text._sentence import Sentence, depths, read_heads, tokenize
from cvljax.data.text._sst import add_phrases, keep_two_classes

SST = "(1 (2 It) (1 (2 's) (0 -LRB-dull)))\n(2 (2 8\xa01\\/2) (2 .))\n"
CONLLU = """\
# text = Don't go
1-2|Don't|_|_|_|_|_|_|_|_
1|Do|do|AUX|_|_|3|aux|_|_
2|n't|not|PART|_|_|3|advmod|_|_
2.1|you|_|_|_|_|_|_|3:nsubj|_
3|go|go|VERB|_|_|0|root|_|_

1|#|_|_|_|_|0|root|_|_

""".replace("|", "\t")
VARIATIONS = [
    lambda text: text,
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: "\n" + text.replace("\n", "\r").rstrip(),
]


def read(folder, kind, files, **options):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return read_corpus(folder, kind, **options)


def texts(examples):
    return [(example.text, example.label) for example in examples]


def test_exactly_the_trees_are_accepted():
    accepted = 0
    for heads in itertools.product("01234", repeat=4):
        try:
            accepted += bool(read_heads(heads, ""))
        except InputError as error:
            assert "cycle" in str(error)  # noqa: PT017
    assert accepted == 5**3  # Cayley's formula


@pytest.mark.parametrize("vary", VARIATIONS)
def test_sst_gives_sentences_and_distinct_phrases(tmp_path, vary):
    corpus = read(tmp_path, SENTIMENT, {"train.txt": vary(SST * 2)})
    assert texts(corpus.splits["train"][:2]) == [
        ("it 's -lrb-dull", "negative"),
        ("8\xa01/2 .", "neutral"),
    ]
    keep_two_classes(corpus)
    add_phrases(corpus)
    assert texts(corpus.splits["train"][2:]) == [
        ("-lrb-dull", "negative"),
        ("'s -lrb-dull", "negative"),
    ]
    assert "2 are left out: each is neutral" in corpus.notes[0]


def test_a_phrase_keeps_the_arcs_inside_it():
    assert Sentence(tuple("abcde"), "", (1, 4, 3, 1, 4)).part(1, 4).heads == (0, 2, 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'Reviews\n\nLabel;Sentence\nGOOD;"""Up"" is fun"\n;\nneutral;"so\nso"\n'),
        ("a.tsv", 'text\tlabel\n"Up" is fun\tgood\n\nso so\tneutral'),
        ("a.txt", 'text\tlabel\r\n"""Up"" is fun"\tgood\r\n"so\r\nso"\tneutral\r\n'),
        (
            "a.jsonl",
            '{"text": "\\"Up\\" is fun", "label": "good"}\n\n{"Text": "so so", "label": "neutral"}',
        ),
    ],
)
def test_tables_of_labelled_sentences(tmp_path, name, text):
    corpus = read(tmp_path, SENTIMENT, {name: text})
    keep_two_classes(corpus)
    assert texts(corpus.splits["train"]) == [('" up " is fun', "good"), ("so so", "neutral")]


def test_missing_splits_are_held_out_and_a_new_file_is_for_testing(tmp_path):
    table = "text,label\n" + "".join(f"word {n % 20},{n % 2}\n" for n in range(40))
    corpus = read(tmp_path, SENTIMENT, {"a.csv": table})
    corpus.complete(0.2)
    sides = [{example.text for example in split} for split in corpus.splits.values()]
    assert [len(side) for side in sides] == [13, 3, 4]
    assert len(set.union(*sides)) == 20
    # A run of an earlier release has no record of its examples, and goes by the name.
    older = {name: corpus.identity[name] for name in ("name", "digest")}
    other = table.replace("word", "other")
    for index, (run, name, content, split) in enumerate(
        [
            (corpus.identity, "b", table + "new,1", "train"),
            (corpus.identity, "a", other, "test"),
            (older, "a", table + "new,1", "train"),
            (older, "b", table, "train"),
            (older, "c", table + "new,1", "test"),
        ]
    ):
        files = {f"{name}.csv": content, "run/metrics.jsonl": '{"step": 1}'}
        (folder := tmp_path / str(index)).mkdir()
        assert list(read(folder, SENTIMENT, files, trained_on=run).splits) == [split]


def test_every_label_stays_in_training_under_one_spelling(tmp_path):
    rows = [f"word {n},{n if n < 9 else ('9', '9.0')[n % 2]}" for n in range(40)]
    corpus = read(tmp_path, SENTIMENT, {"a.csv": "\n".join(["text,label", *rows])})
    corpus.complete(0.4)
    assert {example.label for example in corpus.splits["train"]} == set("0123456789")


def test_a_quotation_mark_moves_no_field_of_a_tsv(tmp_path):
    rows = {'"a\t12"\tyes\t7': '" a\t12 "', '"a\nb"\tc\tyes\t7': "a b\tc"}
    for row, text in rows.items():
        corpus = read(tmp_path, PAIRS, {"a.tsv": f"premise\thypothesis\tlabel\tid\n{row}"})
        assert texts(corpus.splits["train"]) == [(text, "yes")]


def test_snli_and_sick(tmp_path):
    pair = {"gold_label": "neutral", "sentence1": '"Hi" he said.', "sentence2": "A man."}
    snli = "\t".join([*pair, "label2"]) + "\n" + "\t".join([*pair.values(), ""]) + "\n"
    sick = "pair_ID\tsentence_A\tsentence_B\trelatedness_score\tentailment_judgment\n"
    files = {
        "snli_1.0_train.jsonl": json.dumps({**pair, "annotator_labels": ["neutral"]}),
        "snli_1.0_train.txt": snli,
        "snli_1.0_test.txt": snli,
        "SICK_trial.txt": sick + '1\t"Hi" he said.\tA man.\t3\tNEUTRAL\n',
        "README.txt": "sentence1, sentence2",
    }
    splits = read(tmp_path, PAIRS, files).splits
    assert list(map(texts, splits.values())) == [[('" hi " he said .\ta man .', "neutral")]] * 3


@pytest.mark.parametrize("vary", VARIATIONS)
def test_conllu_is_read_and_written_with_its_other_lines(tmp_path, vary):
    first, second = read(tmp_path, TREEBANK, {"a.conllu": vary(CONLLU)}).splits["train"]
    sentence = first.sentences[0]
    assert (sentence.words, sentence.heads) == (("Do", "n't", "go"), (2, 2, 2))
    assert second.text == "#"
    blocks = list(read_blocks(File(tmp_path / "a.conllu")))
    assert "".join(b.with_parse(b.parsed.heads, b.parsed.relations) for b in blocks) == CONLLU
    assert "2\tn't\tnot\tPART\t_\t_\t1\ty\t_\t_" in blocks[0].with_parse([0, 0, 1], "xyz")


def test_a_raw_sentence_becomes_conllu():
    text = new_block(tokenize("Go,\tnow", ""), 7).with_parse([0, 0, 0], "abc")
    assert text.replace("\t", "|").splitlines()[:4] == [
        "# sent_id = 7",
        "# text = Go, now",
        "1|Go|_|_|_|_|0|a|_|SpaceAfter=No",
        "2|,|_|_|_|_|1|b|_|_",
    ]


def test_wordnet_gives_each_word_its_definition_without_the_examples(tmp_path):
    synset = '38 00 s 02 Big(p) 0 large 1 001 & 33 a 0000 | of size; not "small"; "a big dog"  \n'
    files = {"data.adj": "  1 A licence | text\n" + synset, "data.adv": "1 02 r 01 so 0 000 | thus"}
    files["more.csv"] = "word,definition\nNaN,no number"
    assert texts(read(tmp_path, DEFINITIONS, files).splits["train"]) == [
        ('of size ; not " small "', "big"),
        ('of size ; not " small "', "large"),
        ("thus", "so"),
        ("no number", "nan"),
    ]


@pytest.mark.parametrize(
    ("kind", "name", "text", "message"),
    [
        (SENTIMENT, "train.txt", SST[:-3], "line 2: the tree is cut short"),
        (SENTIMENT, "train.txt", SST + "(7 (2 a))", "line 3: a phrase's label is '7'"),
        (SENTIMENT, "train.txt", SST + "(2 a) (2 b)", "line 3: expected one tree"),
        (SENTIMENT, "train.txt", SST + "(2 )", "line 3: a phrase is empty"),
        (SENTIMENT, "a.csv", "text,label\nfine,1\n ,0\n", "line 3: text is empty"),
        (SENTIMENT, "a.csv", "text,label\nfine,NaN\n", "line 2: the label is NaN"),
        (SENTIMENT, "a.csv", "fine,1\n", "no usable file. Expected SST's"),
        (SENTIMENT, "test.csv", "text,label\nfine,1\n", "no train file"),
        (SENTIMENT, "a.jsonl", '{"text": "a"}', r"a\.jsonl: its records must have text, label"),
        (SENTIMENT, "a.jsonl", '{"text": "a", "label": 1', "line 1: .*not valid JSON"),
        (TREEBANK, "a.conllu", CONLLU.replace("0\troot", "1\troot", 1), "line 3: .* has a cycle"),
        (TREEBANK, "a.conllu", CONLLU.replace("3\taux", "4\taux"), "head of word 1 is '4'"),
        (TREEBANK, "a.conllu", CONLLU.replace("\t", " "), "line 2: 1 columns"),
        (TREEBANK, "a.conllu", CONLLU.replace("\n\n", "\n"), "line 7: the ID is '1', not 4"),
        (TREEBANK, "a.conllu", "# nothing\n", "has no sentences"),
        (DEFINITIONS, "data.noun", "00001740 03 n 01 entity", "line 1: expected a synset"),
    ],
)
def test_a_bad_file_is_named(tmp_path, kind, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, kind, {name: text})


def test_parses_are_found_by_their_letters(tmp_path):
    read(
        tmp_path, TREEBANK, {"a.conllu": CONLLU, "b.toks": "A well-made toy", "b.parents": "3 3 0"}
    )
    ours = [Sentence(tuple(text.split()), "here") for text in ("a well - made toy", "don't go")]
    assert read_trees(tmp_path, ours) == [(4, 4, 1, 1, 4), (1, 1)]
    with pytest.raises(InputError, match=r"no parse of 1 of the 1 sentences.*here: go"):
        read_trees(tmp_path, [Sentence(("go",), "here")])


def test_a_parse_stays_a_tree_however_the_words_are_split():
    rng = np.random.default_rng(0)
    for _ in range(200):
        theirs, ours = (
            tuple("".join(c + " " * rng.integers(2) for c in "abcdefgh").split()) for _ in "12"
        )
        order, heads = rng.permutation(len(theirs)), np.empty(len(theirs), int)
        heads[order] = [order[rng.integers(max(i, 1))] for i in range(len(order))]
        parse = Sentence(theirs, "", tuple(heads.tolist()))
        assert depths(match_parses([Sentence(ours, "")], [parse], "")[0]).count(None) == 0
        assert match_parses([parse], [parse], "") == [parse.heads]


@pytest.mark.parametrize("count", [1, 3, 20])
def test_the_widths_pad_least(count):
    lengths = np.random.default_rng(count).geometric(0.3, 40)
    distinct = sorted(set(lengths))

    def cost(widths):
        return sum(min(width for width in widths if width >= length) for length in lengths)

    others = itertools.combinations(distinct[:-1], min(count, len(distinct)) - 1)
    assert cost(choose_widths(lengths, count)) == min(cost([*w, distinct[-1]]) for w in others)
    assert len(choose_widths(lengths, count)) <= count


def test_the_public_files_have_their_known_sizes(shared):
    def sizes(name, kind):
        return [len(split) for split in read_corpus(shared(f"data/{name}"), kind).splits.values()]

    assert sizes("sick", PAIRS) == [4500, 500, 4927]
    assert sizes("snli", PAIRS) == [1666, 200, 400]
    assert sizes("sst", SENTIMENT) == [8544, 1101, 2210]
    test = read_corpus(shared("data/ud_ewt/en_ewt-ud-test.conllu.gz"), TREEBANK, {}).splits["test"]
    assert (len(test), sum(example.length for example in test)) == (2077, 25_094)
