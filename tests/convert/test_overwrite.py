"""`--overwrite` replaces a model's own files in one step, and nothing of the user's."""

import errno
import itertools
import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import save_file

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import publish, staging_folder
from mtnlg_convert import writers
from mtnlg_convert.conversion import convert
from mtnlg_convert.destination import claim_destination
from mtnlg_convert.megatron.reader import MegatronWeights
from support.tiny import ROOT, save_hf_model

TRAINED, PIECES = (ROOT / "tests" / "fixtures" / name for name in ("checkpoint-v1", "pieces-v1"))
MINE = ["README.md", "serve.sh", "data/train.jsonl", ".git/config", "lora.safetensors", "engines/notes.txt"]
MINE += ["release/NOTES", "checkpoint-500/config.json", "checkpoint-500/model.safetensors", "1_data/config.json"]
STALE = ["special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates/rag.jinja"]
STALE += ["vocab.json", "merges.txt", "tokenizer.model", "tekken.json", "generation_config.json"]


def write(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def contents(folder):
    """What a reader finds under each name."""
    paths = (path for path in folder.rglob("*") if path.is_file() and ".mtnlg-swap" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def identities(folder):
    paths = {folder / part for name in MINE for part in (name, os.path.dirname(name))}  # noqa: PTH120
    return {path: (path.stat().st_ino, path.is_file() and path.stat().st_ctime_ns) for path in paths}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    state = save_hf_model(folder / "source").state_dict()
    shutil.copytree(TRAINED, folder / "mtnlg")
    (shutil.copytree(PIECES, folder / "tensorrt") / "expected.json").unlink()
    write(folder / "tensorrt", ["engines/pp000-tp000-000.plan", "engines/pp000-tp000-000.json"])
    convert(folder / "source", folder / "megatron", to="megatron", tp=2)
    hf = shutil.copytree(folder / "source", folder / "hf")
    (hf / "model.safetensors").unlink()
    save_file({"x": torch.ones(1)}, hf / "part-a.safetensors")
    (hf / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict.fromkeys(state, "part-a.safetensors")})
    )
    write(hf, ["model-00002-of-00009.safetensors", "pytorch_model.bin", "modules.json", "1_Pooling/config.json"])
    return folder


@pytest.mark.parametrize(
    ("old", "to"),
    [("hf", "hf"), ("hf", "mtnlg"), ("mtnlg", "tensorrt"), ("tensorrt", "megatron"), ("megatron", "megatron")],
)
def test_only_the_models_own_files_are_replaced(tmp_path, models, old, to):
    out = shutil.copytree(models / old, tmp_path / "out")
    write(out, MINE + STALE)
    (tmp_path / "alias").symlink_to(out)
    before = identities(out)
    convert(models / "source", tmp_path / "alias", to=to, overwrite=True)
    convert(models / "source", tmp_path / "fresh", to=to)
    assert contents(out) == contents(tmp_path / "fresh") | dict.fromkeys(MINE, b"mine")
    assert identities(out) == before and (tmp_path / "alias").is_symlink()
    assert not any(x.is_symlink() or (x.is_dir() and not any(x.iterdir())) for x in out.rglob("*"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alias", "fresh", "out"]


def replace(out, new, kill_at):
    """In a child process, which gets SIGKILL just before its `kill_at`th change to a folder."""
    try:
        calls = itertools.count()

        def deadly(function):
            return lambda *x, **y: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == kill_at else function(*x, **y)

        for name in ("rename", "replace", "link", "symlink", "unlink", "mkdir", "rmdir"):
            setattr(os, name, deadly(getattr(os, name)))
        with claim_destination(out, overwrite=True):
            shutil.copytree(new, staging_folder(out), dirs_exist_ok=True)
            publish(out)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_one_whole_model_and_the_next_conversion_tidies_up(tmp_path, monkeypatch, models):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # A kill, unlike a power cut, loses no write.
    monkeypatch.setattr("mtnlg.utils.locks.SECONDS_TO_EXPIRE", 0.2)
    old, new = shutil.copytree(models / "megatron", tmp_path / "old"), tmp_path / "new"
    convert(TRAINED, new, to="megatron")
    write(old, ["README.md", "release/NOTES"])
    (old / "tokenizer.json").rename(tmp_path / "blob")
    (old / "tokenizer.json").symlink_to("../blob")
    versions = {2: contents(old), 1: contents(new) | {"README.md": b"mine", "release/NOTES": b"mine"}}
    seen = []
    for kill_at in itertools.count():
        out = shutil.copytree(old, tmp_path / f"out{kill_at}", symlinks=True)
        if not (child := os.fork()):
            replace(out, new, kill_at)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        seen.append(tp := MegatronWeights(out / "release").step.tp)
        assert contents(out) == versions[tp]
        with pytest.raises(MtnlgError, match="pass --overwrite"), claim_destination(out, overwrite=False):
            pass
        assert contents(out) == versions[tp] and not (out / ".mtnlg-swap").exists()
        assert not list(tmp_path.glob(".*"))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and seen == sorted(seen, reverse=True) and min(seen.count(1), seen.count(2)) > 10


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out/config.json", "config.json would be overwritten"),
        ("out/adapter_config.json", "holds a PEFT adapter"),
        (".out.partial/notes.txt", "lies where .* is built"),
    ],
)
def test_a_file_of_the_users_that_is_in_the_way_is_named_and_nothing_changes(tmp_path, name, message):
    shutil.copytree(TRAINED, tmp_path / "out")
    write(tmp_path, [name])
    before = contents(tmp_path)
    with pytest.raises(MtnlgError, match=message):
        convert(TRAINED, tmp_path / "out", to="hf", overwrite=True)
    assert contents(tmp_path) == before and not (tmp_path / "out" / ".mtnlg-swap").exists()


def test_a_folder_named_like_the_one_that_earlier_releases_moved_dest_to_stays(tmp_path):
    write(tmp_path, [".out.replaced/notes.txt"])
    for _ in range(2):
        convert(TRAINED, tmp_path / "out", overwrite=True)
    assert contents(tmp_path / ".out.replaced") == {"notes.txt": b"mine"}


def test_nothing_behind_a_linked_subfolder_is_replaced(tmp_path, models):
    out = shutil.copytree(TRAINED, tmp_path / "out")
    (out / "release").symlink_to(shutil.copytree(models / "megatron" / "release", tmp_path / "elsewhere"))
    with pytest.raises(MtnlgError, match="release would be overwritten"):
        convert(TRAINED, out, to="megatron", overwrite=True)
    assert contents(tmp_path / "elsewhere") == contents(models / "megatron" / "release")


def test_files_that_appear_at_a_new_destination_during_the_conversion_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "compare", lambda *_: write(tmp_path / "out", ["README.md"]))
    convert(TRAINED, tmp_path / "out")
    assert set(contents(tmp_path / "out")) == {"README.md", "manifest.json", "pp000-tp000.safetensors"}


def test_a_disk_without_links_is_refused_before_the_work(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    out = shutil.copytree(TRAINED, tmp_path / "out")
    monkeypatch.setattr(os, "link", unsupported)
    with pytest.raises(MtnlgError, match=r"cannot be replaced in one step \(Operation not permitted\)"):
        convert(TRAINED, out, overwrite=True)
    assert contents(out) == contents(TRAINED) and list(tmp_path.iterdir()) == [out]
