import gzip

import numpy as np
import pytest

from cvljax._io.errors import InputError
from cvljax.data.text._glove import read_vectors

CLEAN = "the 0.5 -1.0\ncat 2.0 3.0\n. . . 0.1 0.2\nno\xa0break 4.0 5.0\n"
WORDS = ["cat", "dog", "the"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        ("\ufeff" + CLEAN.replace("\n", "\r\n\r\n")).encode(),
        f"4 2\n{CLEAN}".encode(),
        CLEAN.upper().replace(" ", "\t").encode(),
        f"Cat 9.0 9.0\n{CLEAN}THE 9.0 9.0".encode(),
        gzip.compress(CLEAN.encode()),
        f"{CLEAN}  7.0 7.0\n".encode(),
        f"  7.0 7.0\n{CLEAN}".encode(),
        f"5 2\n\t 7.0 7.0\n{CLEAN}".replace("\n", " \n").encode(),
        f"at home 7.0 7.0\n1984 7 7\n{CLEAN}".encode(),
    ],
    ids=range(10),
)
def test_variations_give_the_same_vectors(tmp_path, content):
    (tmp_path / "glove.txt").write_bytes(content)
    np.testing.assert_equal(read_vectors(tmp_path, WORDS), [[2, 3], [np.nan] * 2, [0.5, -1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "dog 1.0", "line 5: expected a word and 2 numbers"),
        (CLEAN + "dog 1.0 2.0 3.0", "line 5: expected a word and 2 numbers.* found 3"),
        ("the 0.1 0.2\nfilm 0.4 0.5 0.6", "line 2: expected a word and 2 numbers.* found 3"),
        ("the 0.1 0.2\nfilm 4e-1 0 1", "line 2: expected a word and 2 numbers.* found 3"),
        ("2 3\nthe 0.1 0.2\ncat 0.4 0.5", "line 2: expected a word and 3 numbers.* found 2"),
        ("the,0.1,0.2", "line 1: expected a word and its numbers, with spaces"),
        (CLEAN + "caf\udce9 1.0 2.0", "line 5: not UTF-8"),
        (CLEAN + "dog 1.0 x", "line 5: the word is not followed by numbers"),
        (CLEAN + "dog 1.0 nan", "line 5: the vector holds NaN"),
        ("", "none of the 3 words"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "glove.txt").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(InputError, match=message):
        read_vectors(tmp_path / "glove.txt", WORDS)


def test_a_word_finds_its_vector_however_its_accent_is_encoded(tmp_path):
    (tmp_path / "words.vec").write_text("Cafe\u0301 1.0 2.0", "utf-8")
    assert read_vectors(str(tmp_path), ["caf\xe9"]).tolist() == [[1, 2]]


def test_binary_vectors_are_named_as_such(tmp_path):
    (tmp_path / "news.bin").write_bytes(b"1 2\nthe " + np.float32([1, 2]).tobytes())
    with pytest.raises(InputError, match=r"news\.bin is binary"):
        read_vectors(tmp_path, WORDS)
