import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data import documents, tokenizing, word_cache
from mtnlg_data.documents import DocumentReader
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_data.records import files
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
    monkeypatch.setattr(documents, "CHUNK_CHARACTERS", 401)
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 401)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("style", ["byte-level", "prefix space", "sentencepiece"])
def test_cutting_a_long_document_changes_no_id(style: str, prose: str, tmp_path: Path) -> None:
    backend = tokenizers.Tokenizer(models.BPE())
    if style == "sentencepiece":  # No word splitting, so tokens cross words.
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
    tokenizer = Tokenizer.load(name)
    assert word_cache.splits_at_spaces(tokenizer)
    assert_pieces_match_the_whole(tokenizer, prose, tmp_path)


@pytest.mark.parametrize("style", ["gpt2", "digits", "llama", "qwen", "bert", "unsplit", "spaced token", "rstrip"])
def test_looking_words_up_changes_no_id(style: str, monkeypatch: pytest.MonkeyPatch) -> None:
    rng = random.Random(2)
    atoms = [*AWKWARD, *" \t\n\r\x0b\x1c\x85\xa0\u180e\u2003\u0301\0'.a7", " ", " ", "'s", "a b"]
    texts = ["".join(rng.choices(atoms, k=rng.randrange(30))) for _ in range(600)]
    backend = tokenizers.Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style not in ("llama", "qwen", "unsplit"))
    backend.pre_tokenizer = as_bytes
    if style == "digits":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), as_bytes])
    elif style in ("llama", "qwen"):
        pattern = tokenizers.Regex(word_cache._PATTERNS[style == "qwen"]["Regex"])
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), as_bytes])
        backend.normalizer = normalizers.NFC()
    elif style == "bert":
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    end = tokenizers.AddedToken("<|endoftext|>", normalized=False, lstrip=True, rstrip=style == "rstrip")
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, special_tokens=[end], show_progress=False))
    backend.add_tokens([tokenizers.AddedToken("a b" if style == "spaced token" else "   ", normalized=style != "bert")])
    tokenizer = Tokenizer(backend)
    monkeypatch.setattr(word_cache, "_MAX_BYTES", 50_000)
    cache = word_cache.WordCache(tokenizer)
    looked_up = [ids.tolist() for start in range(0, 600, 50) for ids in cache.encode_batch(texts[start : start + 50])]
    assert (looked_up == tokenizer.encode_batch(texts)) == word_cache.splits_at_spaces(tokenizer)
    assert word_cache.splits_at_spaces(tokenizer) == (style not in ("unsplit", "spaced token", "rstrip"))
    encoder = tokenizing.Encoder(tokenizer)
    for start in range(0, 100, 5):
        before = ". ".join(texts[start : start + 5] * 2)
        for after in ([], [before.replace("7", "", 1)], [before[:40], before[60:]]):
            whole, *left = (len(ids) + 1 for ids in tokenizer.encode_batch([before, *after]))
            assert encoder.tokens_lost([before], after) == whole - sum(left)


@pytest.mark.parametrize("chunk", ["some words " * 100, "日本語です。" * 200], ids=["spaced", "unspaced"])
def test_segments_stay_small(small_tokenizer: Tokenizer, chunk: str) -> None:
    assert max(len(segment.text) for segment in tokenizing._segments([chunk] * 50, small_tokenizer)) < 2 * len(chunk)
