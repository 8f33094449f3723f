"""WordPiece, sentence pairs and windows, beside transformers."""

import itertools
import json

import numpy as np
import pytest
import tokenizers
import transformers

from mtnlg.errors import MtnlgError
from mtnlg.text.bert_inputs import LONGEST_ANSWER, PairFormat, best_span
from mtnlg.text.tokenizer import Tokenizer
from support.tiny import TEXT, bert_tokenizer, tokenizer

SAMPLE = "Hello world, café naïve 日本 [MASK] unbelievable!"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wordpiece")
    bert_tokenizer().save(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def write_vocabulary(folder, more=(), ending="\n", encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    tokens = [bert_tokenizer().token(index) for index in range(bert_tokenizer().vocab_size)]
    (folder / "vocab.txt").write_bytes((ending.join([*tokens, *more]) + ending).encode(encoding))
    return folder


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_vocabulary_gives_transformers_ids_however_it_was_saved(tmp_path, ending, encoding):
    expected = transformers.BertTokenizer.from_pretrained(write_vocabulary(tmp_path / "clean"))(SAMPLE).input_ids
    saved = write_vocabulary(tmp_path / "saved", ending=ending, encoding=encoding)
    for name in (saved, saved / "vocab.txt"):
        loaded = Tokenizer.load(name)
        assert loaded.encode(SAMPLE, add_special=True) == expected
        assert loaded.unk_id not in loaded.encode("hello world") and loaded.mask_id in expected


def test_case_follows_the_settings_or_else_the_vocabulary(tmp_path):
    write_vocabulary(tmp_path, ["Hello"])
    assert Tokenizer.load(tmp_path).encode("Hello") == [401]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    assert Tokenizer.load(tmp_path).encode("Hello") == bert_tokenizer().encode("hello")


def test_tokens_that_an_older_transformers_added_keep_their_ids(tmp_path):
    write_vocabulary(tmp_path, [" "])
    (tmp_path / "added_tokens.json").write_text('{"[E1]": 402, "covid": 401}')
    (tmp_path / "special_tokens_map.json").write_text('{"additional_special_tokens": ["[E1]"]}')
    loaded = Tokenizer.load(tmp_path)
    assert loaded.encode("COVID [E1]") == [401, 402]
    assert (loaded.is_special(401), loaded.is_special(402)) == (False, True)


def test_a_text_file_that_is_no_vocabulary_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("one\ntwo\n")
    with pytest.raises(MtnlgError, match=r"no line with \[UNK\]"):
        Tokenizer.load(tmp_path / "notes.txt")
    with pytest.raises(MtnlgError, match=r"\[CLS\]"):
        PairFormat(tokenizer(), 16)


def test_training_gives_the_same_vocabulary_each_time():
    again = Tokenizer.train_wordpiece(lambda: [TEXT[:50_000]], 401)
    assert (again.fingerprint, again.vocab_size) == (bert_tokenizer().fingerprint, 401)
    assert not again.is_special(again.encode("xq")[-1])


@pytest.mark.parametrize("limit", [12, 13])
def test_truncated_pairs_and_their_segments_match(reference, limit):
    for first, second in itertools.product(range(1, 14), repeat=2):
        texts = "a " * first, "b " * second
        expected = reference(*texts, truncation=True, max_length=limit)
        [pair] = PairFormat(bert_tokenizer(), limit).encode(texts[:1], texts[1:])
        assert (pair.ids, pair.segments) == (expected.input_ids, expected.token_type_ids)
        assert pair.dropped == first + second + 3 - len(pair.ids)
    [single] = PairFormat(bert_tokenizer(), limit).encode([SAMPLE])
    assert single.ids == reference(SAMPLE, truncation=True, max_length=limit).input_ids


@pytest.mark.parametrize(
    ("template", "inputs"),
    [
        ("[CLS] $A [SEP] [SEP] $B [SEP]", ["input_ids", "token_type_ids"]),  # XLM-R's
        ("[CLS] $A [SEP] $B:1 [SEP]:1", ["input_ids"]),
    ],
)
def test_a_pair_has_the_tokenizers_own_layout(tmp_path, template, inputs):
    usual = bert_tokenizer()
    backend = tokenizers.Tokenizer.from_str(usual.serialize()[0])
    specials = [("[CLS]", usual.cls_id), ("[SEP]", usual.sep_id)]
    backend.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", template, specials)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs)
    Tokenizer(backend, {"model_input_names": inputs}).save(tmp_path)
    pairs = PairFormat(Tokenizer.load(tmp_path), 13)
    for first, second in itertools.product(range(1, 12), repeat=2):
        texts = "a " * first, "b " * second
        expected, [pair] = theirs(*texts, truncation=True, max_length=13), pairs.encode(texts[:1], texts[1:])
        assert (pair.ids, pair.segments) == (expected.input_ids, expected.get("token_type_ids", [0] * len(pair.ids)))
    [window] = pairs.windows("a", "b c")
    assert window.pair.ids[window.tokens_of(2, 3)[0]] == usual.encode("c")[0]
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "model": {"family": "bert"}}))
    assert PairFormat(Tokenizer.load(tmp_path), 13).join([7], [8]) == PairFormat(usual, 13).join([7], [8])


@pytest.mark.parametrize("characters", [20, 900, 4000])
def test_windows_are_those_of_transformers(reference, characters):
    question, context = "What is a naïve assertion?", TEXT[:characters]
    expected = reference(
        question,
        context,
        truncation="only_second",
        max_length=384,
        stride=128,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    windows = PairFormat(bert_tokenizer(), 384).windows(question, context)
    assert [window.pair.ids for window in windows] == expected.input_ids
    for window, offsets in zip(windows, expected.offset_mapping, strict=True):
        assert window.offsets == [tuple(pair) for pair in offsets[window.pair.boundary : -1]]
        first, last = window.offsets[1], window.offsets[-1]
        assert window.tokens_of(first[0], last[1]) == (window.pair.boundary + 1, len(window.pair.ids) - 2)
        assert window.tokens_of(first[0], last[1] + 1) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_best_span_is_the_best_of_all_short_ones_in_the_context(seed):
    [window] = PairFormat(bert_tokenizer(), 384).windows("why?", TEXT[: 5 + 60 * seed])
    logits = np.random.default_rng(seed).normal(size=(len(window.pair.ids), 2))
    logits[0] = logits[-1] = 9
    inside, count = logits[window.pair.boundary :], len(window.offsets)
    expected = max(
        (inside[first, 0] + inside[last, 1], window.offsets[first][0], window.offsets[last][1])
        for first in range(count)
        for last in range(first, min(count, first + LONGEST_ANSWER))
    )
    assert best_span(window, logits) == expected
