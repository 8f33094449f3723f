"""Real sentences, as token ids."""

import csv
import random
from pathlib import Path

from tokenizers import Tokenizer

from genbench.paths import model_folder

Texts = list[list[int]]
TASKS = ("SST-2", "MRPC", "RTE")


def read_sentences(model: str, glue: Path, split: str) -> Texts:
    """Those of GLUE's tasks that have the split as a plain file, shuffled, each with its special tokens."""
    sentences: list[str] = []
    for path in filter(Path.is_file, (glue / task / f"{split}.tsv" for task in TASKS)):
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
                sentences += [text for name, text in row.items() if name.startswith("sentence") or "String" in name]
    random.Random(0).shuffle(sentences)
    tokenizer = Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
    tokenizer.no_padding()
    return [encoding.ids for encoding in tokenizer.encode_batch(sentences)]


def of_length(sentences: Texts, length: int, count: int) -> Texts:
    """`count` texts, made by running sentences together."""
    (first, *_, last), inner = sentences[0], length - 2
    words = [token for sentence in sentences for token in sentence[1:-1]]
    return [[first, *words[number * inner : (number + 1) * inner], last] for number in range(count)]
