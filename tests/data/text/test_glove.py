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
    ],
    ids=range(6),
)
def test_variations_give_the_same_vectors(tmp_path, content):
    (tmp_path / "glove.txt").write_bytes(content)
    np.testing.assert_equal(read_vectors(tmp_path, WORDS), [[2, 3], [np.nan] * 2, [0.5, -1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "dog 1.0", "line 5: expected a word and 2 numbers"),
        (CLEAN + "dog 1.0 2.0 3.0", "line 5: 3 numbers, not 2"),
        (CLEAN + "dog 1.0 x", "line 5: the word is not followed by numbers"),
        (CLEAN + "dog 1.0 nan", "line 5: the vector holds NaN"),
        ("", "none of the 3 words"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "glove.txt").write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        read_vectors(tmp_path / "glove.txt", WORDS)
