import errno
import json
import os
import re
import shutil
import threading
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.utils import progress
from mtnlg_convert import streams, writers
from mtnlg_convert.conversion import convert
from support.tiny import ROOT, TEXT, load_quietly, save_hf_model, tokenizer

TRAINED = ROOT / "tests" / "fixtures" / "checkpoint-v1"
IDS = torch.randint(101, (2, 23), generator=torch.Generator().manual_seed(0))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_the_tokenizer_is_unchanged_at_each_hop_from_hugging_face_and_back(tmp_path, kind):
    save_hf_model(tmp_path / "0", kind)
    # For qwen2, transformers imposes Qwen's own word splitting on any vocabulary.
    words = find_model(tmp_path / "0").tokenizer() if kind == "qwen2" else tokenizer()
    for hop, options in enumerate([{"tp": 4}, {"tp": 3, "pp": 3}, {"to": "hf"}], 1):
        convert(tmp_path / str(hop - 1), tmp_path / str(hop), **options)
        assert find_model(tmp_path / str(hop)).tokenizer().fingerprint == words.fingerprint
    assert load_quietly(tmp_path / "3", "AutoTokenizer").encode(TEXT[:500]) == words.encode(TEXT[:500])
    assert names_in(tmp_path) == list("0123")


@torch.no_grad()
def test_an_export_that_qwen2_would_tokenize_otherwise_is_written_as_llama(tmp_path):
    original, text = save_hf_model(tmp_path / "hf", "qwen2"), "In 1234, cafe\u0301s:\n\n" + TEXT[:500]
    tokenizer().save(tmp_path / "words")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").encode(text) != tokenizer().encode(text)
    convert(tmp_path / "hf", tmp_path / "ours", tokenizer=tmp_path / "words")
    report = convert(tmp_path / "ours", tmp_path / "out", to="hf")
    assert "Written as llama" in report and "equal token ids" in report
    exported, their_tokenizer = load_quietly(tmp_path / "out"), load_quietly(tmp_path / "out", "AutoTokenizer")
    assert their_tokenizer.encode(text) == tokenizer().encode(text)
    torch.testing.assert_close(exported(IDS).logits, original(IDS).logits, atol=1e-5, rtol=0)


def test_an_export_whose_token_ids_cannot_be_kept_is_refused(tmp_path):
    save_hf_model(tmp_path / "hf", "qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1)
    tokenizer().save(tmp_path / "words")
    with pytest.raises(MtnlgError, match="change this tokenizer for a qwen2 model"):
        convert(tmp_path / "hf", tmp_path / "out", to="hf", tokenizer=tmp_path / "words")
    assert names_in(tmp_path) == ["hf", "words"]


def test_each_shard_holds_its_own_ranks_rows(tmp_path):
    attention = save_hf_model(tmp_path / "hf", "llama", vocab_size=101).model.layers[2].self_attn
    convert(tmp_path / "hf", tmp_path / "out", tp=2, pp=2)
    shard = load_file(tmp_path / "out" / "pp001-tp001.safetensors")
    assert torch.equal(shard["weight/blocks.2.qkv.weight[60:72,0:48]"], attention.k_proj.weight[12:])
    assert torch.equal(shard["weight/blocks.2.attention_output.weight[0:48,24:48]"], attention.o_proj.weight[:, 24:])
    assert shard["weight/head.output.weight[51:101,0:48]"].shape == (50, 48)


def test_a_large_export_is_split_into_files_with_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "HUGGINGFACE_FILE_BYTES", 25_000)
    original = save_hf_model(tmp_path / "hf").bfloat16().state_dict()
    convert(tmp_path / "hf", tmp_path / "out", to="hf", dtype="bf16")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    files = [load_file(tmp_path / "out" / file) for file in set(index["weight_map"].values())]
    sizes = [sum(tensor.nbytes for tensor in file.values()) for file in files]
    assert len(files) > 5 and sum(sizes) == index["metadata"]["total_size"]
    assert all(size <= 25_000 or len(file) == 1 for size, file in zip(sizes, files, strict=True))
    torch.testing.assert_close(load_quietly(tmp_path / "out").state_dict(), original, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_resharding_carries_the_optimizer_state_uncast_and_the_training_position(tmp_path, dtype):
    assert "with optimizer state" in convert(TRAINED, tmp_path / "out", pp=2, dtype=dtype)
    before, after = Checkpoint(TRAINED), Checkpoint(tmp_path / "out")
    assert (after.manifest.tp, after.manifest.pp, after.manifest.training) == (1, 2, {"step": 7})
    for name, state in before.manifest.by_tensor():
        expected = before.read(name, state=state).to(torch.float16 if dtype and state == "weight" else torch.float32)
        torch.testing.assert_close(after.read(name, state=state), expected, atol=0, rtol=0)


def test_weights_only_drops_the_optimizer_state_and_the_training_position(tmp_path):
    convert(TRAINED, tmp_path / "out", weights_only=True)
    checkpoint = Checkpoint(tmp_path / "out")
    assert (checkpoint.states, checkpoint.manifest.training) == (("weight",), None)


@pytest.mark.parametrize("to", ["mtnlg", "hf"])
def test_a_cast_that_overflows_names_the_tensor_and_leaves_nothing(tmp_path, to):
    model = save_hf_model(tmp_path / "hf")
    model.transformer.h[2].mlp.c_fc.weight.data[3, 5] = -70_000
    model.save_pretrained(tmp_path / "hf")
    with pytest.raises(MtnlgError, match=r"blocks\.2\.mlp_up\.weight holds -70000, and float16 ends at 65504"):
        convert(tmp_path / "hf", tmp_path / "new" / "parents" / "out", to=to, dtype="fp16")
    assert names_in(tmp_path) == ["hf"]


def test_a_damaged_source_leaves_the_older_destination_as_it_was(tmp_path):
    shard = shutil.copytree(TRAINED, tmp_path / "damaged") / "pp001-tp001.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    shutil.copytree(TRAINED, tmp_path / "out")
    with pytest.raises(MtnlgError, match="fails its checksum"):
        convert(tmp_path / "damaged", tmp_path / "out", pp=2, overwrite=True)
    Checkpoint(tmp_path / "out").verify()
    assert names_in(tmp_path) == ["damaged", "out"]


@pytest.mark.parametrize("to", ["mtnlg", "hf", "megatron"])
def test_a_writer_that_swaps_two_tensors_is_caught_and_nothing_is_kept(tmp_path, monkeypatch, to):
    save_hf_model(tmp_path / "hf")
    assert "Read back 40 tensors: all equal the source's" in convert(tmp_path / "hf", tmp_path / "right", to=to)
    swap = {"blocks.1.mlp_norm.bias": "blocks.2.mlp_norm.bias", "blocks.2.mlp_norm.bias": "blocks.1.mlp_norm.bias"}

    class Swapping(streams.Streams):
        def of(self, name, *arguments, **options):
            return super().of(swap.get(name, name), *arguments, **options)

    monkeypatch.setattr(streams, "Streams", Swapping)
    with pytest.raises(MtnlgError, match=r"differs from its source.*blocks\.[12]\.mlp_norm\.bias"):
        convert(tmp_path / "hf", tmp_path / "wrong", to=to)
    assert names_in(tmp_path) == ["hf", "right"]


def test_a_bit_that_changes_on_its_way_to_the_disk_is_caught(tmp_path, monkeypatch):
    write = writers.write_tensors

    def write_badly(path, tensors):
        write(path, tensors)
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))

    monkeypatch.setattr(writers, "write_tensors", write_badly)
    with pytest.raises(MtnlgError, match=r"differs from its source.*head\.\S+ has other values"):
        convert(TRAINED, tmp_path / "out", to="hf", dtype="bf16")
    assert names_in(tmp_path) == []


@pytest.mark.parametrize("failing", [[True, False], [False, True]])
def test_a_failed_job_stops_the_one_beside_it(monkeypatch, failing):
    monkeypatch.setattr(streams, "CHUNK_ELEMENTS", 1)
    source, begun, rows = streams.Streams(Checkpoint(TRAINED), None, weights_only=True), threading.Event(), []

    def job(fails):
        if fails:
            begun.wait(60)
            raise MtnlgError("no room")
        for row in source.of("embedding.tokens.weight", (range(source.config.vocab), range(1))).chunks:
            rows.append(row)
            begun.set()
            time.sleep(0.05)

    with pytest.raises(MtnlgError, match="no room"):
        source.map_concurrently(job, failing)
    assert 0 < len(rows) < source.config.vocab


def test_a_log_gets_lines_of_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    convert(TRAINED, tmp_path / "out")
    lines = capsys.readouterr().err
    assert all(re.search(rf"^{work}: (.+) of \1$", lines, re.MULTILINE) for work in ("Converting", "Comparing"))


def test_a_tokenizer_is_added_only_if_it_fits(tmp_path):
    tokenizer().save(tmp_path / "words")
    save_hf_model(tmp_path / "hf", vocab_size=320)
    (tmp_path / "hf" / "tokenizer.json").unlink()
    convert(tmp_path / "hf", tmp_path / "out", tokenizer=tmp_path / "words")
    assert find_model(tmp_path / "out").tokenizer().fingerprint == tokenizer().fingerprint
    with pytest.raises(MtnlgError, match="has 301 tokens, and the model only"):
        convert(TRAINED, tmp_path / "small", tokenizer=tmp_path / "words")


def test_a_full_disk_is_found_before_writing(tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(MtnlgError, match=r"needs [\d.]+ kB, and its disk has 1\.0 kB free"):
        convert(TRAINED, tmp_path / "out")
    assert names_in(tmp_path) == []


def test_a_disk_that_fills_while_writing_is_named_and_the_older_destination_stays(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.copytree(TRAINED, tmp_path / "out")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(MtnlgError, match=r"out was not written: No space left on device\. Free some space"):
        convert(TRAINED, tmp_path / "out", overwrite=True)
    assert names_in(tmp_path) == ["out"] and Checkpoint(tmp_path / "out").manifest.tp == 2


def test_a_destination_below_a_file_is_refused(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(MtnlgError, match=r"cannot be made, because \S+notes is a file"):
        convert(TRAINED, tmp_path / "notes" / "models" / "out")
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_norm_is_stored_once_and_an_export_stops_at_one_that_was_altered(tmp_path):
    damaged = shutil.copytree(TRAINED, tmp_path / "damaged")
    (item,) = Checkpoint(damaged).manifest.by_tensor()["blocks.1.mlp_norm.weight", "weight"]
    tensors = load_file(TRAINED / item.file)
    save_file(tensors | {item.key: tensors[item.key] + 1}, damaged / item.file)
    with pytest.raises(MtnlgError, match=r"blocks\.1\.mlp_norm\.weight\S+ fails its checksum"):
        convert(damaged, tmp_path / "out", to="hf")
    assert names_in(tmp_path) == ["damaged"]


def test_fused_parts_of_several_types_are_joined_in_the_widest(tmp_path):
    save_hf_model(tmp_path / "hf", "llama")
    tensors = load_file(tmp_path / "hf" / "model.safetensors")
    keys = [f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkv"]
    tensors = {key: x.bfloat16() if key == keys[1] else x.clone() for key, x in tensors.items()}
    save_file(tensors, tmp_path / "hf" / "model.safetensors")
    convert(tmp_path / "hf", tmp_path / "out", tp=3)
    assert torch.equal(Checkpoint(tmp_path / "out").read("blocks.1.qkv.weight"), torch.cat([tensors[k] for k in keys]))


def test_only_overwrite_replaces_an_empty_folder_or_a_model(tmp_path):
    (tmp_path / "out").mkdir()
    for options, files in [({"tp": 2}, 3), ({"to": "hf"}, 3), ({}, 2)]:
        with pytest.raises(MtnlgError, match=r"already exists.* pass --overwrite"):
            convert(TRAINED, tmp_path / "out", **options)
        convert(TRAINED, f"{tmp_path}/out/", overwrite=True, **options)
        assert (names_in(tmp_path), len(names_in(tmp_path / "out"))) == (["out"], files)


@pytest.mark.parametrize(
    "files",
    [
        ["out"],
        ["out/thesis.tex"],
        ["out/config.json", "out/manifest.json"],
        ["out/config.json", "out/model.safetensors", "out/logs/run.txt"],
    ],
    ids=str,
)
def test_overwrite_leaves_other_things_alone(tmp_path, files):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("mine")
    with pytest.raises(MtnlgError, match=r"is a file|holds no model"):
        convert(TRAINED, tmp_path / "out", overwrite=True)
    assert all((tmp_path / file).read_text() == "mine" for file in files)


@pytest.mark.parametrize(
    ("model", "destination"),
    [("run/model", "run/model/"), ("run/model", "run"), ("run/model", "alias"), ("links", "run/model")],
)
def test_overwrite_never_replaces_the_source(tmp_path, monkeypatch, model, destination):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(TRAINED, tmp_path / "run" / "model")
    (tmp_path / "alias").symlink_to(source)
    shutil.copytree(source, "links", copy_function=os.symlink)
    with pytest.raises(MtnlgError, match="holds the model that is being converted"):
        convert(model, destination, overwrite=True)
    assert Checkpoint(source).manifest.tp == 2


def test_the_working_folder_is_not_replaced_under_the_users_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MtnlgError, match=r"holds the working folder.* such as .*/model"):
        convert(TRAINED, ".", overwrite=True)


def test_a_destination_that_a_killed_overwrite_had_moved_aside_comes_back(tmp_path):
    shutil.copytree(TRAINED, tmp_path / ".out.replaced")
    with pytest.raises(MtnlgError, match="already exists"):
        convert(TRAINED, tmp_path / "out")
    assert names_in(tmp_path) == ["out"]
    Checkpoint(tmp_path / "out").verify()
