"""The manifest: what model a checkpoint holds, and which file holds each slice of it."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.parallel.regions import Region, coverage_error, label
from mtnlg.parallel.sharding import stored_params
from mtnlg.utils.files import read_json_object
from mtnlg.utils.validation import describe

MANIFEST = "manifest.json"
VERSION = 1


class NewerFormat(MtnlgError):
    """The checkpoint is not damaged, but a later release wrote it."""


class Slice(BaseModel, extra="forbid", frozen=True):
    """One box of one logical tensor, stored as one safetensors tensor."""

    name: str
    state: str  # "weight", or an optimizer moment of the same shape.
    bounds: tuple[tuple[NonNegativeInt, NonNegativeInt], ...]
    dtype: Literal["F64", "F32", "F16", "BF16"]
    file: Annotated[str, StringConstraints(pattern=r"^[\w-]+\.safetensors$")]
    checksums: tuple[str, ...]  # XXH3-64 of each 16 MiB.

    @property
    def region(self) -> Region:
        return tuple(range(*pair) for pair in self.bounds)

    @property
    def key(self) -> str:
        return slice_key(self.name, self.state, self.region)


def slice_key(name: str, state: str, region: Region) -> str:
    return f"{state}/{name}{label(region)}"


class Manifest(BaseModel, extra="forbid", frozen=True):
    format: Literal["mtnlg-checkpoint"] = "mtnlg-checkpoint"
    version: int = VERSION
    model: ModelConfig
    tp: PositiveInt
    pp: PositiveInt
    training: dict[str, Any] | None = None  # The trainer's step and data position.
    slices: tuple[Slice, ...]

    @property
    def states(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(["weight", *(item.state for item in self.slices)]))

    def by_tensor(self) -> dict[tuple[str, str], list[Slice]]:
        """The slices of each (name, state)."""
        grouped = defaultdict(list)
        for item in self.slices:
            grouped[item.name, item.state].append(item)
        return dict(grouped)

    def coverage_error(self) -> str | None:
        """Why the slices are not exactly the model, or None if they are."""
        grouped, states = self.by_tensor(), self.states
        for entry in stored_params(self.model):
            for state in states:
                slices = grouped.pop((entry.name, state), [])
                if reason := coverage_error(entry.shape, [item.region for item in slices]):
                    return f"{state} of {entry.name}: {reason}"
                if len({item.dtype for item in slices}) > 1:
                    return f"{state} of {entry.name} is stored in several types"
        return f"{next(iter(grouped))[0]} is no part of this model" if grouped else None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    content = read_json_object(path)
    if content.get("format") != "mtnlg-checkpoint":
        raise MtnlgError(f"{path} is not the manifest of an mtnlg checkpoint.")
    if (version := content.get("version")) != VERSION:
        newer = isinstance(version, int) and version > VERSION
        fix = "Upgrade mtnlg." if newer else "It is damaged: use another checkpoint, or copy it again."
        kind = NewerFormat if newer else MtnlgError
        raise kind(f"{path} has format version {version!r}, and this mtnlg reads version {VERSION}. {fix}")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise MtnlgError(f"{path} is damaged: {describe(error)}. Use another checkpoint, or copy it again.") from error
    # Each layer has several slices, so this bounds the table that the coverage check builds.
    reason = "it lists too few slices" if manifest.model.layers > len(manifest.slices) else manifest.coverage_error()
    if reason:
        raise MtnlgError(f"{path} is damaged: {reason}. Use another checkpoint, or copy it again.")
    return manifest
