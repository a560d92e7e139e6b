"""Splitting text in any script into words, and the form in which a vocabulary lists them."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import Literal

import regex

TokenizerName = Literal["unicode", "legacy"]

# Chinese, Japanese, Thai, Lao, Khmer, Burmese and others that put no space between words.
_UNSPACED = (
    r"[[\p{L}\p{Nl}]&&[\p{Ideographic}\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Bopomofo}"
    r"\p{Yi}\p{Javanese}\p{Balinese}\p{Line_Break=Complex_Context}]]"
)
# Joiners, soft hyphens and marks of direction stay inside a word. A zero-width space ends it.
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{Nd}}\p{{Nl}}\p{{Cf}}]--{_UNSPACED}--\u200b]"
_END = rf"(?!{_LETTER})"
# Khmer's and Burmese's stacked consonants, marks, and the vowels that follow in Thai and Lao.
_ATTACHED = r"[\u17d2\u1039]\p{L}|[\p{M}\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3]"
_TOKENS = (
    rf"\p{{Logical_Order_Exception}}?{_UNSPACED}(?:{_ATTACHED})*",
    r"(?i:-[lr][rsc]b-)",
    rf"{_LETTER}+?(?=[nN]'[tT]{_END})",
    rf"(?i:n't|'(?:s|re|ve|ll|d|m)){_END}",
    r"\d+(?:[.,:]\d+)+",
    r"(?:[a-zA-Z]\.){2,}|(?i:mrs?|ms|dr|jr|st|vs)\.",
    rf"{_LETTER}+(?:-{_LETTER}+)*",
    r"\.{2,}|--+|``|''",
    r"(?=[^\s\x1c-\x1f])\X",
)
_TOKEN = regex.compile(rf"\p{{Cf}}*+(?:{'|'.join(_TOKENS)})\p{{Cf}}*|\p{{Cf}}+", regex.VERSION1)
_INVISIBLE = regex.compile(r"\p{Cf}")
_OTHER_WIDTH = re.compile("[\uff00-\uffef]+")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_BRACKETS = ("-lrb-", "-rrb-", "-lsb-", "-rsb-", "-lcb-", "-rcb-")
_TREEBANK = {**dict(zip(_BRACKETS, "()[]{}", strict=True)), "``": '"', "''": '"', "`": "'"}


def without_breaks(text: str) -> str:
    """Reviews from the web, such as IMDb's, mark their paragraphs in HTML."""
    return re.sub(r"(?i)<br ?/?>", " ", text)


class Tokenizer:
    """Splits English much as the Penn Treebank and GloVe do, and unspaced text by character."""

    _token: "re.Pattern[str] | regex.Pattern[str]" = _TOKEN

    def __init__(self) -> None:
        self.spelling = functools.lru_cache(maxsize=2**17)(self._spelling)
        """The form of a token that a vocabulary lists."""

    def split(self, text: str) -> list[str]:
        """The words and the punctuation, as they are written."""
        text = without_breaks(text)
        return [text[slice(*x.span())] for x in self._token.finditer(text.translate(_QUOTES))]

    def words(self, text: str) -> list[str]:
        """A question's words, by their spellings. Hyphens and other punctuation are dropped."""
        parts = (part for token in self.split(text) for part in self.spelling(token).split("-"))
        return [part for part in parts if any(map(str.isalnum, part))]

    def fold(self, word: str) -> str:
        """The same for words that differ in case, width, the encoding of accents, or invisibly."""
        if word.isascii():
            return word.lower()
        word = _OTHER_WIDTH.sub(lambda found: unicodedata.normalize("NFKC", found[0]), word)
        return unicodedata.normalize("NFC", _INVISIBLE.sub("", word) or word).lower()

    def _spelling(self, word: str) -> str:
        word = re.sub(r"\\([/*])", r"\1", self.fold(word).translate(_QUOTES))
        return _TREEBANK.get(word, word)


class _Legacy(Tokenizer):
    """What runs without the setting `tokenizer` were trained with. It must never change."""

    _letter = r"[^\s!-/:-@\[-`{-~¡-¿\u2010-\u205e\u3001-\u3011]"
    _token = re.compile(
        rf"-[lr][rsc]b-|{_letter}+?(?=n't\b)|n't\b|'(?:s|re|ve|ll|d|m)\b|\d+(?:[.,:]\d+)+"
        rf"|(?:[a-z]\.){{2,}}|(?:mrs?|ms|dr|jr|st|vs)\.|{_letter}+(?:-{_letter}+)*"
        r"|\.{2,}|--+|``|''|\S",
        re.IGNORECASE,
    )

    def words(self, text: str) -> list[str]:
        return re.findall(r"\w+|'s\b", text.lower())

    def fold(self, word: str) -> str:
        return word.lower()


UNICODE = Tokenizer()
TOKENIZERS: Mapping[TokenizerName, Tokenizer] = {"unicode": UNICODE, "legacy": _Legacy()}
