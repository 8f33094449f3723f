import json
import logging
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer

CORPUS = ["hello world, hello there", "the world is wide and the words are many"] * 3
TEXTS = ["hello world", " two  spaces\n\n\tand 12345 .", "日本語🙂 café\u2028", "a<|endoftext|>b <|im_start|>", ""]


@pytest.fixture
def tokenizer() -> Tokenizer:
    return Tokenizer.train_bpe(CORPUS, 280)


def llama_style() -> tokenizers.Tokenizer:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "▁h", "▁hi"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "h"), ("▁h", "i")], byte_fallback=True))
    backend.add_special_tokens(tokens[:3])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend


@pytest.mark.parametrize("text", TEXTS)
def test_decoding_and_token_bytes_give_the_text_back(tokenizer: Tokenizer, text: str) -> None:
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


def test_byte_level_tokens_cover_every_byte() -> None:
    smallest = Tokenizer.train_bpe(CORPUS, 257)
    spelt = {smallest.token_bytes(token) for token in range(257) if not smallest.is_special(token)}
    assert spelt == {bytes([byte]) for byte in range(256)}
    assert smallest.token_bytes(257) == b""
    with pytest.raises(MtnlgError, match="257 or more"):
        Tokenizer.train_bpe(CORPUS, 256)


def test_sentencepiece_style_bytes_and_bos() -> None:
    llama = Tokenizer(llama_style())
    ids = llama.encode("hi 日 hi")
    assert b"".join(map(llama.token_bytes, ids)) == " hi 日 hi".encode()
    assert (llama.bos_id, llama.eos_id) == (1, 2)
    assert llama.encode("hi 日 hi", add_special=True) == [1, *ids]
    assert llama.decode([1, *ids, 2], skip_special=True) == "hi 日 hi"


def test_stored_truncation_and_padding_are_off(tmp_path: Path) -> None:
    backend = llama_style()
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert [len(ids) for ids in Tokenizer.load(tmp_path / "tokenizer.json").encode_batch(["hi hi hi", "hi"])] == [3, 1]


def test_the_end_token_comes_from_the_most_specific_file(tmp_path: Path) -> None:
    from transformers import AutoTokenizer

    llama_style().save(str(tmp_path / "tokenizer.json"))
    for file, content, expected in [
        ("config.json", {"eos_token_id": [0, 2]}, 0),
        ("special_tokens_map.json", {"eos_token": {"content": "<s>"}}, 1),
        ("tokenizer_config.json", {"eos_token": "</s>"}, 2),
    ]:
        (tmp_path / file).write_text(json.dumps(content))
        assert Tokenizer.load(tmp_path / "tokenizer.json").eos_id == expected
        assert Tokenizer.load(tmp_path).eos_id == (AutoTokenizer.from_pretrained(tmp_path).eos_token_id or 0)


def test_the_fingerprint_survives_saving_and_tells_vocabularies_apart(tokenizer: Tokenizer, tmp_path: Path) -> None:
    tokenizer.save(tmp_path)
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint
    assert Tokenizer.train_bpe(CORPUS, 280).fingerprint == tokenizer.fingerprint
    assert Tokenizer.train_bpe(CORPUS, 279).fingerprint != tokenizer.fingerprint


def test_gpt2_files_saved_on_windows(tokenizer: Tokenizer, tmp_path: Path) -> None:
    tokenizer.save(tmp_path / "json")
    tokenizers.Tokenizer.from_file(str(tmp_path / "json/tokenizer.json")).model.save(str(tmp_path))
    for file in (tmp_path / "vocab.json", tmp_path / "merges.txt"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    loaded = Tokenizer.load(tmp_path)
    assert loaded.encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS)
    assert (loaded.fingerprint, loaded.eos_id) == (tokenizer.fingerprint, tokenizer.eos_id)


def test_a_run_folder_gives_its_newest_whole_checkpoint(tmp_path: Path) -> None:
    for step, size, whole in [("9", 260, True), ("10", 261, True), ("11", 262, False), ("12.partial", 263, True)]:
        checkpoint = tmp_path / f"checkpoints/step-{step}"
        Tokenizer.train_bpe(CORPUS, size).save(checkpoint)
        if whole:
            (checkpoint / "manifest.json").write_text("{}")
    assert Tokenizer.load(tmp_path).vocab_size == 261


def test_bad_input_is_explained(tokenizer: Tokenizer, tmp_path: Path) -> None:
    with pytest.raises(MtnlgError, match=r"surrogate pair.*character 2"):
        tokenizer.encode("ab\ud83d")
    with pytest.raises(MtnlgError, match="no tokenizer at"):
        Tokenizer.load(tmp_path / "missing")
    with pytest.raises(MtnlgError, match="has no tokenizer"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model":')
    with pytest.raises(MtnlgError, match="valid tokenizer"):
        Tokenizer.load(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_agrees_with_transformers_before_and_after_saving(
    name: str, tmp_path: Path, caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> None:
    from transformers import AutoTokenizer

    ours, original = Tokenizer.load(name), AutoTokenizer.from_pretrained(name)
    ours.save(tmp_path)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    exported = AutoTokenizer.from_pretrained(tmp_path)
    assert not caplog.records
    assert exported.chat_template == original.chat_template
    assert Tokenizer.load(tmp_path).fingerprint == ours.fingerprint
    for theirs in (original, exported):
        assert ours.encode_batch(TEXTS, add_special=True) == theirs(TEXTS)["input_ids"]
        assert (ours.eos_id, ours.bos_id, ours.vocab_size) == (theirs.eos_token_id, theirs.bos_token_id, len(theirs))


def test_transformers_keeps_the_bos_of_a_saved_tokenizer(tmp_path: Path) -> None:
    from transformers import AutoTokenizer

    llama = Tokenizer(llama_style())
    llama.save(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)("hi 日")["input_ids"] == llama.encode("hi 日", add_special=True)


def test_special_tokens_are_added_as_transformers_adds_them(tokenizer: Tokenizer, tmp_path: Path) -> None:
    from transformers import AutoTokenizer

    tokens, text = ["<SQL>", "he", "</SQL>", "<SQL>", "<|endoftext|>"], "say <SQL> hello</SQL><|endoftext|>"
    tokenizer.save(tmp_path / "before")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "before")
    theirs.add_special_tokens({"additional_special_tokens": tokens})
    tokenizer.with_special_tokens(tokens).save(tmp_path / "after")
    ours = Tokenizer.load(tmp_path / "after")
    assert (tokenizer.vocab_size, ours.vocab_size, len(theirs)) == (280, 282, 282)
    assert (ids := ours.encode(text)) == theirs.encode(text)
    assert ours.decode(ids, skip_special=True) == theirs.decode(ids, skip_special_tokens=True) == "say  llo"
