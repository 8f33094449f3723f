"""Reads tests/fixtures/checkpoint-v1 and -v2, which stand for users' checkpoints: never write them again."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from mtnlg.checkpoint.manifest import NewerFormat, read_manifest
from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.checkpoint.runs import step_folder
from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg.parallel import regions
from mtnlg.parallel.sharding import stored_params
from mtnlg.weights.safetensors_io import CHECKSUM_BLOCK_BYTES, TensorStream, read_header, write_tensors
from mtnlg.weights.scratch import Scratch
from support.tiny import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"
FIXTURE_2 = FIXTURE.with_name("checkpoint-v2")
SHARD = "pp001-tp001.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "checkpoint")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_version_1_checkpoint_keeps_its_values():
    checkpoint = find_model(FIXTURE).weights()
    manifest = checkpoint.manifest
    assert (manifest.version, manifest.tp, manifest.pp, manifest.training) == (1, 2, 2, {"step": 7})
    assert checkpoint.states == ("weight", "exp_avg", "exp_avg_sq")
    assert checkpoint.read("blocks.1.qkv.weight")[5].tolist() == [8020.0, 8021.0, 8022.0, 8023.0]
    for number, entry in enumerate(stored_params(checkpoint.config)):
        counted = 1000.0 * number + torch.arange(math.prod(entry.shape)).reshape(entry.shape)
        for state, fraction in zip(checkpoint.states, (0, 0.25, 0.5), strict=True):
            assert torch.equal(checkpoint.read(entry.name, state=state), counted + fraction), (entry.name, state)


def test_a_version_2_checkpoint_keeps_its_values_and_its_generation_config():
    new, old = Checkpoint(FIXTURE_2), Checkpoint(FIXTURE)
    assert (new.manifest.version, new.manifest.training) == (2, {"step": 7})
    assert new.config == old.config.model_copy(update={"generation": '{"top_k": 1}'})
    assert all(torch.equal(new.read(name), old.read(name)) for name in old.table)
    assert json.loads(new.manifest.to_json()) == json.loads((FIXTURE_2 / "manifest.json").read_text())
    assert "generation" not in json.loads(old.manifest.to_json())["model"]


def test_any_changed_byte_of_a_manifest_is_damage(tmp_path):
    whole = (FIXTURE_2 / "manifest.json").read_bytes().rstrip()
    for at in (
        *range(45),
        *range(45, len(whole), 29),
        whole.index(b'"step":7') + 7,
        *range(len(whole) - 32, len(whole)),
    ):
        for bit in (1, 3):
            (tmp_path / "manifest.json").write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
            with pytest.raises(MtnlgError) as error:
                read_manifest(tmp_path)
            assert not isinstance(error.value, NewerFormat)


def test_a_manifest_may_be_reformatted_and_on_purpose_edited(tmp_path):
    content = json.loads((FIXTURE_2 / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(content, indent=4, sort_keys=True), "utf-16", newline="\r\n")
    assert read_manifest(tmp_path) == read_manifest(FIXTURE_2)
    (tmp_path / "manifest.json").write_text(json.dumps(content | {"training": None, "checksum": None}))
    assert read_manifest(tmp_path).training is None


def test_reads_into_scratch_share_one_buffer():
    checkpoint, scratch = Checkpoint(FIXTURE), Scratch(1000)
    addresses = set()
    for entry in stored_params(checkpoint.config):
        values = checkpoint.read(entry.name, scratch=scratch)
        assert torch.equal(values, checkpoint.read(entry.name))
        addresses.add(values.data_ptr())
    assert len(addresses) == 1


def test_shards_open_with_the_safetensors_library():
    checkpoint = Checkpoint(FIXTURE)
    files = {path.name: load_file(path) for path in FIXTURE.glob("*.safetensors")}
    for item in checkpoint.manifest.slices:
        assert torch.equal(files[item.file].pop(item.key), checkpoint.read(item.name, item.region, item.state))
    assert list(files.values()) == [{}] * 4


def test_checksums_do_not_depend_on_how_a_tensor_was_chunked(tmp_path):
    values = torch.arange(CHECKSUM_BLOCK_BYTES // 4 + 1000, dtype=torch.float32).reshape(-1, 8)
    checksums = write_tensors(tmp_path / "f", {"x": TensorStream(values.dtype, values.shape, values.split(70_001))})
    stored, tail = read_header(tmp_path / "f")["x"], (range(len(values) - 200, len(values)), range(3, 7))
    assert checksums == {"x": [stored.checksum(0), stored.checksum(1)]}
    stored.read_into(tail, out := torch.empty(200, 4))
    assert torch.equal(out, values[regions.index(tail)])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), r"head\.output\.weight\S+ fails its checksum"),
        (lambda data: data[:-1], r"ends before \S+head\.output\.weight"),
        (lambda data: data[:100], "no whole safetensors header"),
        (lambda data: b"", "no whole safetensors header"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), r"qkv\.weight\S+ has 32 bytes, which is not .* F16"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), r"qkv\.weight\S+ is not in the file as the manifest"),
    ],
    ids=["flipped bit", "last byte lost", "header cut", "emptied", "narrower type", "other type"],
)
def test_a_damaged_shard_is_named(folder, damage, message):
    (folder / SHARD).write_bytes(damage((folder / SHARD).read_bytes()))
    with pytest.raises(MtnlgError, match=f"{SHARD}.*{message}"):
        Checkpoint(folder).verify()


def test_a_deleted_shard_is_named_and_a_rank_that_does_not_need_it_still_loads(folder):
    (folder / SHARD).unlink()
    assert Checkpoint(folder).read("blocks.0.qkv.weight")[0, 0] == 2000
    with pytest.raises(MtnlgError, match=rf"{SHARD}: the weight of blocks\.1\.qkv\.weight.* file is missing"):
        Checkpoint(folder).read("blocks.1.qkv.weight")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3, novelty=1), "format version 3.* Upgrade mtnlg"),
        (lambda m: m.pop("version"), "format version None.* damaged"),
        (lambda m: m["slices"].pop(0), r"embedding\.tokens\.weight: \[0:6,0:4\] is missing"),
        (lambda m: m["slices"].append(m["slices"][0]), r"embedding\.tokens\.weight: .* stored 2 times"),
        (lambda m: m["slices"].append(m["slices"][0] | {"name": "stray"}), "stray is no part of this model"),
        (lambda m: m["slices"][0].update(dtype="F16"), r"embedding\.tokens\.weight is stored in several types"),
        (lambda m: m["slices"][0].update(file="../other.safetensors"), r"slices\.0\.file"),
        (lambda m: m["model"].update(vocab=10), r"embedding\.tokens\.weight: .* outside its shape"),
    ],
    ids=["future version", "no version", "missing", "twice", "extra", "wrong type", "outside the folder", "wrong size"],
)
def test_a_manifest_that_is_not_exactly_the_model_is_refused(folder, change, message):
    edit_manifest(folder, change)
    with pytest.raises(MtnlgError, match=message):
        find_model(folder)


def test_a_run_folder_means_its_newest_whole_checkpoint_and_a_wrong_step_lists_the_others(tmp_path):
    for step in (9, 10):
        shutil.copytree(FIXTURE, step_folder(tmp_path, step))
    shutil.copytree(FIXTURE, tmp_path / "checkpoints" / ".step-00000011.partial")
    assert find_model(tmp_path).folder == find_model(tmp_path / "checkpoints").folder == step_folder(tmp_path, 10)
    with pytest.raises(MtnlgError, match=r"step-00000011 does not exist.* has: step-00000009, step-00000010\."):
        find_model(str(step_folder(tmp_path, 11)))


@pytest.mark.parametrize(
    ("name", "message"),
    [("checkpoint/typo", "does not exist"), ("checkpoint/manifest.json", "is a file"), (".", "holds no model")],
)
def test_a_path_that_is_no_model_is_refused(folder, monkeypatch, name, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(MtnlgError, match=message):
        find_model(name)
