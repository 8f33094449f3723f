"""The manifest of a folder's ONNX pieces: the conversion's flags, and each rank's steps. It does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import xxhash
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json_object
from mtnlg.utils.validation import describe

PIECES = "pieces.json"
VERSION = 2
CONVERT_AGAIN = "Copy the folder again, or convert the model again."
NO_INT8 = "TensorRT supports weight-only quantization in int4, and not in int8."
# The values that the driver fills before a program's first step. Only some encoders' programs have the last.
INPUTS, POSITIONS, SEGMENTS = "inputs", "positions", "segments"

Precision = Literal["fp32", "bf16", "fp16"]
FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.(onnx|safetensors)$")]


@dataclass(frozen=True)
class Conversion:
    """The flags of `mtnlg-convert` that are fixed in the pieces."""

    tp: PositiveInt
    pp: PositiveInt
    dtype: Precision
    quantize: Literal["int8", "int4"] | None  # Only version 1 has int8.

    @property
    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in vars(self).items() if value)

    def check(self, folder: Path, **given: object) -> None:
        """Refuse any of `tp`, `pp`, `dtype` and `quantize` that is given, not None, and differs."""
        wrong = {name: value for name, value in given.items() if value not in (None, getattr(self, name))}
        if wrong:
            asked = " ".join(f"--{name} {value}" for name, value in wrong.items())
            raise MtnlgError(
                f"{folder} was converted with {self.flags}, so its pieces cannot run with {asked}. "
                f"Drop {asked}, or convert again with it."
            )


class Value(BaseModel, extra="forbid", frozen=True):
    """A tensor that passes between steps: one row of this shape for each token."""

    dtype: Literal["fp32", "bf16", "fp16", "int32"]
    shape: tuple[PositiveInt, ...]


class Weight(BaseModel, extra="forbid", frozen=True):
    file: FileName
    key: str
    checksums: tuple[str, ...]  # XXH3-64 of each 16 MiB.


class _Step(BaseModel, extra="forbid", frozen=True):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Subgraph(_Step):
    """One ONNX graph."""

    kind: Literal["piece"] = "piece"
    file: FileName
    checksum: str
    weights: tuple[Weight, ...]

    @property
    def fingerprint(self) -> str:
        """Differs if the graph or any weight does."""
        return xxhash.xxh3_64_hexdigest(self.model_dump_json().encode())


class Attend(_Step):
    """From query, key and value to the heads' outputs, through the cache if there is one."""

    kind: Literal["attend"] = "attend"
    layer: NonNegativeInt


class Turns(_Step):
    """From the positions to RoPE's cosines and sines, for `layer` and all layers with the same RoPE."""

    kind: Literal["turns"] = "turns"
    layer: NonNegativeInt = 0  # In version 1, all layers have the same.


class DriverStep(_Step):
    """The driver's other steps between pieces.

    `sum` all-reduces its input in place.
    `select` keeps the rows whose logits or final states are requested; later steps see only those.
    """

    kind: Literal["sum", "select"]


Step = Annotated[Subgraph | Attend | Turns | DriverStep, Field(discriminator="kind")]


class Program(BaseModel, extra="forbid", frozen=True):
    """One rank's forward pass."""

    values: dict[str, Value]
    steps: tuple[Step, ...]
    result: str

    @property
    def pieces(self) -> list[Subgraph]:
        return [step for step in self.steps if isinstance(step, Subgraph)]

    @property
    def given(self) -> list[str]:
        return [INPUTS, POSITIONS, *[SEGMENTS] * (SEGMENTS in self.values)]

    def find_error(self) -> str | None:
        made = set(self.given)
        for step in self.steps:
            if missing := set(step.inputs) - made:
                return f"{min(missing)} is read before it is made"
            made.update(step.outputs)
        return None if made == set(self.values) and self.result in made else "its steps and its values differ"


class PiecesManifest(BaseModel, extra="forbid", frozen=True):
    format: Literal["mtnlg-pieces"] = "mtnlg-pieces"
    version: int = VERSION
    conversion: Conversion
    programs: tuple[Program, ...]  # Stage by stage, and by tensor rank within each.

    def program(self, stage: int, rank: int) -> Program:
        return self.programs[stage * self.conversion.tp + rank]

    def find_error(self) -> str | None:
        if len(self.programs) != self.conversion.tp * self.conversion.pp:
            return f"it has {len(self.programs)} programs for {self.conversion.flags}"
        return next(filter(None, (program.find_error() for program in self.programs)), None)


def rank_name(stage: int, rank: int) -> str:
    return f"pp{stage:03d}-tp{rank:03d}"


def read_pieces(folder: Path) -> PiecesManifest:
    path = folder / PIECES
    content = read_json_object(path)
    if (version := content.get("version")) not in (1, VERSION):
        fix = "Upgrade mtnlg." if isinstance(version, int) and version > VERSION else CONVERT_AGAIN
        raise MtnlgError(f"{path} has format version {version!r}, and this mtnlg reads up to {VERSION}. {fix}")
    try:
        manifest = PiecesManifest.model_validate(content)
    except ValidationError as error:
        raise MtnlgError(f"{path} is damaged: {describe(error)}. {CONVERT_AGAIN}") from error
    if reason := manifest.find_error():
        raise MtnlgError(f"{path} is damaged: {reason}. {CONVERT_AGAIN}")
    return manifest
