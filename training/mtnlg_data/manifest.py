"""blend.json: a curated corpus's sources and their weights."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json_object, user_path
from mtnlg.utils.validation import Amount, describe

MANIFEST, TOKENIZER_FOLDER = "blend.json", "tokenizer"
_LARGEST_BYTES = 1 << 22

SourceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=100)]
Weight = Annotated[Amount, Field(le=1e18)]


class Member(BaseModel, extra="forbid", strict=True):
    name: SourceName
    weight: Weight


class Manifest(BaseModel, extra="forbid", strict=True):
    version: Literal[1] = 1
    tokenized: bool
    sources: Annotated[list[Member], Field(min_length=1)]

    def path_of(self, member: Member, folder: Path) -> Path:
        """A dataset's prefix, or else a JSON Lines file."""
        return folder / (member.name if self.tokenized else f"{member.name}.jsonl")

    def share_of(self, member: Member) -> float:
        return member.weight / sum(source.weight for source in self.sources)


def find_manifest(path: Path) -> Path | None:
    """`path` may be a curated folder or its blend.json."""
    file = path if path.name == MANIFEST else path / MANIFEST
    return file if file.is_file() else None


def read_manifest(path: Path) -> Manifest:
    def unusable(cause: str) -> MtnlgError:
        return MtnlgError(f"{path} is unusable: {cause}. Mend it, or curate the corpus again.")

    if path.stat().st_size > _LARGEST_BYTES:
        raise unusable("it is far too large")
    content = read_json_object(path)
    if content.get("version") != 1:
        raise MtnlgError(
            f"{path} has format version {content.get('version')!r:.40}, but this release reads 1. "
            "Upgrade mtnlg, or curate the corpus again."
        )
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise unusable(describe(error)) from None
    if not any(member.weight for member in manifest.sources):
        raise unusable("every weight is 0")
    return manifest


def blend_members(path: str, weight: float, alone: bool) -> list[tuple[str, float]]:
    """Expands a recipe's source into (path, weight) pairs. A curated blend's sources divide its weight."""
    file = find_manifest(user_path(path))
    if file is None:
        return [(path, weight)]
    manifest = read_manifest(file)

    def weight_of(member: Member) -> float:
        # A blend on its own keeps its exact ratios, which shares such as 1/3 would round.
        return member.weight if alone and weight else float(f"{weight * manifest.share_of(member):.6g}")

    return [(str(manifest.path_of(member, file.parent)), weight_of(member)) for member in manifest.sources]
