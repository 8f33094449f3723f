"""A text that is tokenized in pieces has the ids that it has whole."""

import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from mtnlg.errors import MtnlgError
from mtnlg.text import pieces
from mtnlg.text.tokenizer import Tokenizer
from support import tiny

ODD = [
    "<s>",
    "<|endoftext|>",
    "[SEP]",
    "  ",
    "\n\n",
    "'s",
    "日本語、",
    "e\u0301",
    "🙂",
    "1234567",
    "a" * 300,
    "-" * 300,
]


def sentencepiece(model, trainer, split):
    """Without `split`, as Llama 2's: its tokens may span words."""
    backend = tokenizers.Tokenizer(model)
    if split:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    lines = [*tiny.TEXT[:20_000].splitlines(), *ODD]
    backend.train_from_iterator(lines, trainer(vocab_size=500, special_tokens=["<s>"], show_progress=False))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(backend)


KINDS = {
    "bytes": tiny.tokenizer,
    "wordpiece": lambda: Tokenizer.train_wordpiece(lambda: [tiny.TEXT[:20_000]], 400),
    "metaspace": lambda: sentencepiece(models.BPE(unk_token="<s>"), trainers.BpeTrainer, split=True),
    "unsplit": lambda: sentencepiece(models.BPE(unk_token="<s>"), trainers.BpeTrainer, split=False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_ids_and_offsets_of_the_whole(kind, monkeypatch):
    tokenizer, chance = KINDS[kind](), random.Random(0)
    for size in (1, 40, 700):
        monkeypatch.setattr(pieces, "PIECE_CHARACTERS", size)
        starts = chance.sample(range(len(tiny.TEXT)), 60)
        text = "".join(tiny.TEXT[start : start + chance.randrange(80)] + chance.choice(ODD) for start in starts)
        found = list(pieces.with_offsets(tokenizer, text))
        assert len(found) > 3
        assert tuple([x for piece in column for x in piece] for column in zip(*found, strict=True)) == (
            tokenizer.encode_with_offsets(text)
        )
    opening, closing = pieces.special_ids(tokenizer.encode)
    assert opening + tokenizer.encode("b c") + closing == tokenizer.encode("b c", add_special=True)


def test_no_piece_is_longer_than_allowed():
    encode, text = tiny.tokenizer().encode, "a b " * 500 + "c" * 3000
    assert max(end - start for start, end, _ in pieces.pieces(encode, text[:2500], longest=1000, size=100)) < 1300
    with pytest.raises(MtnlgError, match="no end of a word"):
        list(pieces.pieces(encode, text, longest=1000, size=100))
