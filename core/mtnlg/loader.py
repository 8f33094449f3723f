"""Resolves a command's MODEL argument: a checkpoint, a run folder, a Hugging Face folder or a hub name."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mtnlg.checkpoint.manifest import MANIFEST, read_manifest
from mtnlg.checkpoint.runs import CHECKPOINTS, newest_checkpoint, saved_steps
from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import CONFIG, read_config, read_quantization
from mtnlg.huggingface.generation import GENERATION_CONFIG
from mtnlg.huggingface.index import ADAPTER, ENTRY_FILES, has_weights, refuse_adapter, weight_files
from mtnlg.huggingface.pooling import MODULES, dense_folders, module_files, transformer_folder
from mtnlg.onnx.manifest import PIECES, Conversion, read_pieces
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.text.tokenizer_files import TOKENIZER_FILES
from mtnlg.utils import hub
from mtnlg.utils.files import user_path
from mtnlg.utils.text_files import open_text
from mtnlg.weights.schemes import StoredQuantization

if TYPE_CHECKING:
    from mtnlg.weights.base import Weights

# Megatron's folders. Only the converter reads one, but every command recognises it, to say so.
TRACKER, DEEPSPEED_TRACKER, RELEASE = "latest_checkpointed_iteration.txt", "latest", "release"
_MEGATRON_FILES = ("mp_rank_*", "*model_states.pt", "*.distcp", "common.pt")


@dataclass(frozen=True)
class ModelSource:
    """A model on the local disk. Finding one does not import torch; opening its weights does."""

    folder: Path
    format: Literal["mtnlg", "hf", "dummy"]  # A dummy has random weights, and no files.
    config: ModelConfig
    pieces: Conversion | None = None  # Set for a checkpoint that also holds ONNX pieces.
    commit: str | None = None  # Set for a hub model: the one commit that all its files are from.
    quantization: StoredQuantization | None = None

    def weights(self) -> Weights:
        from mtnlg.checkpoint.reader import Checkpoint
        from mtnlg.huggingface.reader import HuggingFaceWeights
        from mtnlg.weights.dummy import DummyWeights

        if self.format == "dummy":
            return DummyWeights(self.config)
        return Checkpoint(self.folder) if self.format == "mtnlg" else HuggingFaceWeights(self.folder, self.config)

    def tokenizer(self) -> Tokenizer | None:
        """Read once, so that it outlives its files."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.folder) if Tokenizer.present_in(self.folder) else None


def find_model(model: str | Path) -> ModelSource:
    path = user_path(model)
    if not path.exists() and isinstance(model, str) and hub.looks_like_hub_name(model):
        return hub.resolve(model, [CONFIG, ADAPTER, MODULES], partial(_download, model))
    if not path.exists():
        raise MtnlgError(f"{path} does not exist.{_missing_path_hint(path)}")
    if not path.is_dir():
        raise MtnlgError(f"{path} is a file. Name the folder that holds the model.")
    refuse_adapter(path, str(path))
    if megatron_step(path):
        raise MtnlgError(
            f"{path} is a Megatron checkpoint. Convert it first: "
            f"mtnlg-convert {shlex.quote(str(path))} DEST --tokenizer TOKENIZER"
        )
    if not (path / MANIFEST).is_file():
        if ((folder := transformer_folder(path.resolve())) / CONFIG).is_file():
            return _huggingface(folder)
        if not (newest := newest_checkpoint(path.parent if path.name == CHECKPOINTS else path)):
            raise MtnlgError(
                f"{path} holds no model: it has no {MANIFEST} (a checkpoint), no saved step under {CHECKPOINTS}/ "
                f"(a run folder) and no {CONFIG} (a Hugging Face model)."
            )
        path = newest
    pieces = read_pieces(path).conversion if (path / PIECES).is_file() else None
    manifest = read_manifest(path)
    stored = StoredQuantization(manifest.quantize, manifest.quantize) if manifest.quantize else None
    return ModelSource(path.resolve(), "mtnlg", manifest.model, pieces, quantization=stored)


def _huggingface(folder: Path, commit: str | None = None) -> ModelSource:
    config = read_config(folder)
    return ModelSource(folder, "hf", config, commit=commit, quantization=read_quantization(folder, config))


def _download(name: str, snapshot: hub.Snapshot) -> ModelSource:
    snapshot.fetch([ADAPTER, MODULES])
    folder = transformer_folder(snapshot.folder)

    def within(*files: str) -> list[str]:
        return [str(folder.relative_to(snapshot.folder) / file) for file in files]

    refuse_adapter(snapshot.folder, name)
    snapshot.require(within(CONFIG))
    snapshot.fetch([*within(GENERATION_CONFIG, *TOKENIZER_FILES), *module_files(snapshot.folder)])
    if read_config(folder).pooling:  # An unsupported model is refused before its weights are fetched.
        for path in dense_folders(folder):
            snapshot.require([str(path.relative_to(snapshot.folder) / file) for file in ENTRY_FILES])
    snapshot.require(within(*ENTRY_FILES))  # Last, so that a stopped download leaves no commit that looks whole.
    for file in weight_files(folder):
        snapshot.require(within(file))
    return _huggingface(folder, snapshot.commit)  # The config is read again, for an encoder's heads.


def _missing_path_hint(missing: Path) -> str:
    for folder in missing.parents[:2]:
        if steps := saved_steps(folder):
            return f" {folder / CHECKPOINTS} has: {', '.join(path.name for path in steps.values())}."
    return " Name a checkpoint, a run folder, a Hugging Face folder or a hub model."


def megatron_step(folder: Path) -> Path | None:
    """The step folder of a Megatron checkpoint: `folder` itself, or the one that its tracker file names."""
    if not folder.is_dir() or (folder / MANIFEST).is_file() or has_weights(folder):
        return None
    if _is_step(folder):
        return folder
    # Megatron-DeepSpeed writes both trackers, and only this one names its folder.
    if tracker := next((folder / x for x in (DEEPSPEED_TRACKER, TRACKER) if (folder / x).is_file()), None):
        with open_text(tracker, errors="replace") as file:
            name = file.read().strip()
        names = [f"iter_{int(name):07d}", f"global_step{name}"] if name.isdecimal() and len(name) < 20 else [name]
        if step := next((path for path in folder.iterdir() if path.name in names and _is_step(path)), None):
            return step
    steps = sorted(
        path for pattern in ("iter_*", "global_step*", RELEASE) for path in folder.glob(pattern) if _is_step(path)
    )
    if tracker and (steps or tracker.name == TRACKER):
        fix = f"Name a step's folder, such as {steps[-1]}." if steps else "Copy the checkpoint again."
        raise MtnlgError(f"{tracker} says {name[:40]!r}, and no such step is saved beside it. {fix}")
    if len(steps) > 1:
        raise MtnlgError(f"{folder} has no {TRACKER} to choose a step. Name a step's folder, such as {steps[-1]}.")
    return steps[0] if steps else None


def _is_step(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _MEGATRON_FILES)
