import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from mtnlg.tokenizer import Tokenizer
from mtnlg_data import documents, tokenizing
from mtnlg_data.documents import DocumentReader
from mtnlg_data.indexed import IndexedDataset
from mtnlg_data.tokenizing import write_dataset

AWKWARD = ["<|endoftext|>", "don't", " ", "   ", "\n\n", "1234567", "日本語。", "e\u0301", "🙂", "=" * 40, " of the "]


def assert_pieces_match_the_whole(tokenizer: Tokenizer, prose: str, folder: Path) -> None:
    rng = random.Random(1)
    words = prose.split()
    text = "".join(rng.choice(AWKWARD) if rng.random() < 0.5 else " " + rng.choice(words) for _ in range(10_000))
    text += "a" * 2000 + prose[:20_000]
    (folder / "a.txt").write_text(text, encoding="utf-8")
    write_dataset(DocumentReader([folder / "a.txt"]), tokenizer, folder / "a")
    assert [ids.tolist() for ids in IndexedDataset(folder / "a")] == [[*tokenizer.encode(text), tokenizer.eos_id]]


@pytest.fixture
def small_blocks(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(documents, "BLOCK_CHARACTERS", 401)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("style", ["byte-level", "prefix space", "sentencepiece"])
def test_cutting_a_long_document_changes_no_id(style: str, prose: str, tmp_path: Path) -> None:
    backend = tokenizers.Tokenizer(models.BPE())
    if style == "sentencepiece":  # No word splitting, so tokens span words.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style == "prefix space")
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<|endoftext|>"], show_progress=False)
    backend.train_from_iterator(prose.splitlines(keepends=True) + AWKWARD, trainer)
    assert_pieces_match_the_whole(Tokenizer(backend), prose, tmp_path)


@pytest.mark.hub
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_cutting_changes_no_id_of_a_published_tokenizer(name: str, prose: str, tmp_path: Path) -> None:
    assert_pieces_match_the_whole(Tokenizer.load(name), prose, tmp_path)


@pytest.mark.parametrize("block", ["some words " * 100, "日本語です。" * 200], ids=["spaced", "unspaced"])
def test_pieces_stay_small(small_tokenizer: Tokenizer, block: str) -> None:
    assert max(len(piece.text) for piece in tokenizing._pieces([block] * 50, small_tokenizer)) < 2 * len(block)
