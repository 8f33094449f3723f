"""The on-disk cache of one rank's TensorRT engines: finds them, checks what they were built for, builds the rest."""

from __future__ import annotations

import os
import shlex
import sys
import tempfile
from pathlib import Path
from time import monotonic
from typing import Literal

import xxhash
from pydantic import BaseModel, PositiveInt, ValidationError

from mtnlg.checkpoint.manifest import read_manifest
from mtnlg.errors import MtnlgError
from mtnlg.onnx.manifest import PIECES, PiecesManifest, Subgraph, rank_name, read_pieces
from mtnlg.onnx.trt_builder import Builder, sizes_for
from mtnlg.onnx.trt_library import Library
from mtnlg.utils.cli import printable
from mtnlg.utils.files import atomic_write, cache_folder, read_json_object, user_path
from mtnlg.utils.locks import locked

ENGINES = "engines"
LOCATION = "MTNLG_ENGINES"
_ANOTHER_FOLDER = f"Set {LOCATION} to a new folder"


class BuildTarget(BaseModel, extra="forbid", frozen=True):
    """What an engine is tied to."""

    library: str
    library_version: str
    gpu: str
    max_tokens: PositiveInt

    def satisfies(self, other: BuildTarget) -> bool:
        same = (self.library, self.library_version, self.gpu) == (other.library, other.library_version, other.gpu)
        return same and self.max_tokens >= other.max_tokens

    def __str__(self) -> str:
        return f"{self.library} {self.library_version} on {self.gpu}, for steps of up to {self.max_tokens} tokens"


class Record(BuildTarget):
    """An engine's side file. It is written last, so an engine without one counts as missing."""

    format: Literal["mtnlg-engine"] = "mtnlg-engine"
    version: Literal[1] = 1
    inputs: dict[str, tuple[int, ...]]  # Each one's largest shape.
    piece: str  # Its fingerprint.
    checksum: str


class EngineCache:
    def __init__(self, model: Path, stage: int, rank: int, manifest: PiecesManifest | None = None) -> None:
        self._model, self._name = model, rank_name(stage, rank)
        manifest = manifest or read_pieces(model)
        self.program, self._dtype = manifest.program(stage, rank), manifest.conversion.dtype
        self.sizes = sizes_for(read_manifest(model).model)
        chosen = os.environ.get(LOCATION)
        key = xxhash.xxh3_64_hexdigest((model / PIECES).read_bytes())
        self._cache_folder, own = (user_path(chosen) if chosen else cache_folder(ENGINES)) / key, model / ENGINES
        complete = all((own / piece.file).with_suffix(".json").is_file() for piece in self.program.pieces)
        self.folder = own if not chosen and (complete or _writable(own)) else self._cache_folder

    def prepare(self, library: Library, gpu: str, tokens: int) -> None:
        """Refuse engines that were built for something else, then build the missing ones."""
        required = BuildTarget(library=library.name, library_version=library.version, gpu=gpu, max_tokens=tokens)
        if not self._missing(required):
            return
        build = required.model_copy(update={"max_tokens": max(tokens, self.sizes.large)})
        builder = Builder(library, gpu, self.sizes._replace(large=build.max_tokens), self._dtype)
        if not _writable(self.folder):
            raise MtnlgError(f"Engines must be built, and {self.folder} cannot be written to. {_ANOTHER_FOLDER}.")
        waiting = "waiting for another process that is building these engines"
        with locked(self.folder / self._name, on_wait=lambda: self._log(waiting)):
            self._build(builder, build, self._missing(required))  # Another process may have built them meanwhile.

    def read(self, piece: Subgraph) -> bytes:
        plan, record = self._path(piece, ".plan").read_bytes(), self._record(piece)
        if record is None or xxhash.xxh3_64_hexdigest(plan) != record.checksum:
            raise MtnlgError(f"{self._path(piece, '.plan')} fails its checksum. {self.how_to_rebuild()}")
        return plan

    def how_to_rebuild(self) -> str:
        remove = f"Run `rm -r {shlex.quote(str(self.folder))}`" if _writable(self.folder) else _ANOTHER_FOLDER
        return f"{remove}, and the next start rebuilds the engines."

    def checked(self) -> bool:
        """Whether exactly these engines have passed the parity check."""
        stamps = (folder / f"{self._name}.checked" for folder in (self.folder, self._cache_folder))
        return any(stamp.is_file() and stamp.read_bytes() == self._stamp() for stamp in stamps)

    def record_check(self) -> None:
        """With nowhere to write, each start checks again."""
        if folder := next(filter(_writable, (self.folder, self._cache_folder)), None):
            (folder / f"{self._name}.checked").write_bytes(self._stamp())

    def _stamp(self) -> bytes:
        records = (self._record(piece) for piece in self.program.pieces)
        return xxhash.xxh3_64_hexdigest(repr(list(records)).encode()).encode()

    def _path(self, piece: Subgraph, suffix: str) -> Path:
        return (self.folder / piece.file).with_suffix(suffix)

    def _record(self, piece: Subgraph) -> Record | None:
        path = self._path(piece, ".json")
        if not (path.is_file() and self._path(piece, ".plan").is_file()):
            return None
        try:
            return Record.model_validate(read_json_object(path))
        except (ValidationError, MtnlgError) as error:
            raise MtnlgError(f"{path} is damaged, or from a newer mtnlg. {self.how_to_rebuild()}") from error

    def _missing(self, required: BuildTarget) -> list[Subgraph]:
        missing = []
        for piece in self.program.pieces:
            record, plan = self._record(piece), self._path(piece, ".plan")
            if record is None:
                missing.append(piece)
            elif record.piece != piece.fingerprint:
                raise MtnlgError(f"{plan} was built from another model or conversion. {self.how_to_rebuild()}")
            elif not record.satisfies(required):
                raise MtnlgError(f"{plan} was built with {record}, and this is {required}. {self.how_to_rebuild()}")
        return missing

    def _build(self, builder: Builder, build: BuildTarget, pieces: list[Subgraph]) -> None:
        from mtnlg.onnx.weights import Verifier  # It imports torch.
        from mtnlg.utils.progress import ProgressDisplay

        if not pieces:
            return
        verifier, total, started = Verifier(self._model), len(self.program.pieces), monotonic()
        self._log(f"building {len(pieces)} engines in {self.folder}, with {build}")
        with ProgressDisplay() as progress:
            task = progress.add_task(f"{self._name}: engines built", total=total, completed=total - len(pieces))
            for piece in pieces:
                self._store(piece, build, memoryview(builder.build(verifier.checked(piece))))
                progress.advance(task)
        self._log(f"{total} of {total} engines built, after {monotonic() - started:.0f} s")

    def _store(self, piece: Subgraph, build: BuildTarget, plan: memoryview) -> None:
        record = Record(
            **build.model_dump(),
            inputs={name: (build.max_tokens, *self.program.values[name].shape) for name in piece.inputs},
            piece=piece.fingerprint,
            checksum=xxhash.xxh3_64_hexdigest(plan),
        )
        for stale in (self._path(piece, ".json"), self.folder / f"{self._name}.checked"):
            stale.unlink(missing_ok=True)
        _write_file(self._path(piece, ".plan"), plan)
        _write_file(self._path(piece, ".json"), record.model_dump_json(indent=2).encode() + b"\n")

    def _log(self, text: str) -> None:
        sys.stderr.write(printable(f"{self._name}: {text}\n"))  # In one write, since ranks share the stream.
        sys.stderr.flush()


def _writable(folder: Path) -> bool:
    """Creates the folder if it can. Only a real write is reliable on a read-only mount or a network file system."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _write_file(path: Path, content: bytes | memoryview) -> None:
    try:
        with atomic_write(path, locked=True) as file:
            file.write(content)
    except OSError as error:
        raise MtnlgError(f"{path} was not written: {error.strerror}. Free some space, or set {LOCATION}.") from error
