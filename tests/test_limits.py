"""Absurd sizes fail at once, and enormous texts are tokenized in bounded memory or refused."""

import json
import resource

import psutil
import pytest

from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.text.special_tokens import LiteralTokenizer
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data import tokenizing
from mtnlg_train import cli as train
from mtnlg_train.planner import cli as plan

RECIPE = "model: {family: llama, layers: 2, hidden: 32, heads: 2, context: 8}\ntokenizer: {train: 300}\ndata: a.txt\n"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train_bpe(["one\n\n\n\n\ntwo ---- ACGTTGCA"] * 9, 280)


@pytest.mark.parametrize(("command", "flags"), [(train, []), (plan, ["--gpus=8"])], ids=["train", "plan"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.layers", 10**9),
        ("model.hidden", 10**400),
        ("model.vocab", 10**12),
        ("batch", 10**12),
        ("steps", 10**400),
    ],
    ids=lambda part: str(part)[:13],
)
def test_an_absurd_size_in_a_recipe_is_named(tmp_path, monkeypatch, capsys, command, flags, key, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some words to learn " * 50)
    (tmp_path / "a.yaml").write_text(f"{RECIPE}steps: 1\ndata_cache: cache\n")
    with pytest.raises(SystemExit, match="1"):
        command.main(["a.yaml", f"{key}={value}", *flags])
    error = capsys.readouterr().err
    assert f"{key}: should be less than" in error or f"{key}: is far too large" in error


def test_an_absurd_size_in_a_config_json_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 10**9}))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(MtnlgError, match=r"n_layer: .* less than or equal to 10000"):
        find_model(str(tmp_path)).config  # noqa: B018


def test_an_absurd_vocabulary_is_not_trained():
    with pytest.raises(MtnlgError, match="Ask for 16,777,216 or fewer"):
        Tokenizer.train_bpe(["a"], 10**12)


@pytest.mark.parametrize("unit", ["\n", "-", "ACGTTGCA", "🙂"])
def test_a_stretch_with_no_words_is_tokenized_in_parts_and_loses_nothing(tokenizer, monkeypatch, unit):
    monkeypatch.setattr(tokenizing, "_LONGEST_SEGMENT", 3000)
    chunks = ["one", *[unit * (1001 // len(unit))] * 20, "two"]
    assert max(len(segment.text) for segment in tokenizing._segments(chunks, tokenizer)) < 5000
    ((ids, _),) = tokenizing.Encoder(tokenizer).encode([chunks])
    assert tokenizer.decode(ids[:-1].tolist()) == "".join(chunks)


@pytest.mark.parametrize("wrap", [lambda plain: plain, LiteralTokenizer], ids=["text", "chat"])
def test_a_text_that_would_exhaust_memory_is_refused(tokenizer, wrap):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9, before[1]))
    try:
        with pytest.raises(MtnlgError, match=r"20,000,000 characters needs about 6\.4 GB .* Split it"):
            wrap(tokenizer).encode_batch(["\n" * 20_000_000])
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
