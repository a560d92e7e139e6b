"""WordNet's data files: one synset per line, with its words before a bar and its gloss after."""

import re

from cvljax._io.errors import InputError
from cvljax.data._files import File
from cvljax.data.text._sentence import Example, tokenize
from cvljax.data.text._tokenizer import Tokenizer

NAMES = ("data.noun", "data.verb", "data.adj", "data.adv")


def read_wordnet(file: File, tokenizer: Tokenizer) -> list[Example]:
    """One example per word and sense, without the gloss's examples of use."""
    examples = []
    for place, line in file.placed_lines():
        # The licence's lines are indented.
        if line.startswith(" "):
            continue
        found = re.fullmatch(r"\d+ \d+ \w ([0-9a-fA-F]{2}) ([^|]*)\|(.*)", line)
        if found is None:
            raise InputError(f"{place}: expected a synset, a bar and a gloss.")
        if definition := re.split(r'(?:^|[;:,]\s*|\s\s)"', found[3].strip())[0].strip(" ;:"):
            sentences = (tokenize(definition, place, tokenizer),)
            words = found[2].lower().split()[: 2 * int(found[1], 16) : 2]
            # An adjective may end in a marker of its position, such as (p).
            for word in dict.fromkeys(re.sub(r"\(\w+\)$", "", word) for word in words):
                examples.append(Example(sentences, word))
    return examples
