"""Puts a finished corpus in place. Only an older corpus's own files are replaced: all else in its folder stays."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import publish, read_optional_object
from mtnlg_data.curation.config import Config
from mtnlg_data.curation.filters.quality import CLASSIFIER
from mtnlg_data.curation.report import REPORT
from mtnlg_data.curation.report_views import PAGE
from mtnlg_data.indexed_dataset import dataset_files
from mtnlg_data.manifest import MANIFEST, TOKENIZER_FOLDER, read_manifest

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def require_room(out: Path, config: Config) -> None:
    """Raises if the corpus has a file of the same name as one of the user's in `out`."""
    names = _corpus_files((source.name for source in config.sources), bool(config.tokenizer), bool(config.quality))
    names |= {name.parent for name in names}
    if taken := sorted(names.intersection(_other_entries(out))):
        raise MtnlgError(f"{out / taken[0]} is no part of the corpus, and would be overwritten. Move or rename it.")


def publish_corpus(out: Path, config: Config, work: Path) -> None:
    if out.exists():
        require_room(out, config)  # Again, as the job may have taken days.
        out.rename(_previous(out))
    publish(out)
    finish_publishing(out, work)


def finish_publishing(out: Path, work: Path) -> None:
    """Moves the user's files into the new corpus. After a kill before that was in place, the old folder comes back."""
    if not (previous := _previous(out)).exists():
        return
    if not (out / MANIFEST).exists():
        previous.rename(out)
        return
    for name in list(_other_entries(previous)):
        if os.path.lexists(out / name):
            raise MtnlgError(f"{previous / name} cannot go back to {out / name}, which exists. Move one of them.")
        (out / name).parent.mkdir(exist_ok=True)
        (previous / name).rename(out / name)
    # Renamed first: in a half-deleted corpus, nothing would say which files are its own.
    shutil.rmtree(previous.rename(work / f"previous-{os.urandom(4).hex()}"), ignore_errors=True)


def _previous(out: Path) -> Path:
    return out.with_name(f".{out.name}.previous")


def _corpus_files(sources: Iterable[str], is_tokenized: bool, has_classifier: bool) -> set[Path]:
    files = {Path(name) for name in (MANIFEST, REPORT, PAGE, *[CLASSIFIER] * has_classifier)}
    for source in sources:
        files.update(dataset_files(source) if is_tokenized else [Path(f"{source}.jsonl")])
    return files | {Path(TOKENIZER_FOLDER, name) for name in _TOKENIZER_FILES if is_tokenized}


def _other_entries(folder: Path) -> Iterator[Path]:
    """The files and folders that curation did not write, relative to `folder`."""
    own: set[Path] = set()
    if (folder / MANIFEST).is_file():
        manifest, report = read_manifest(folder / MANIFEST), read_optional_object(folder / REPORT)
        own = _corpus_files((x.name for x in manifest.sources), manifest.tokenized, bool(report.get("classifier")))
    for path in folder.glob("*"):
        is_shared = Path(path.name, _TOKENIZER_FILES[0]) in own and path.is_dir() and not path.is_symlink()
        names = (entry.relative_to(folder) for entry in (path.iterdir() if is_shared else [path]))
        yield from (name for name in names if name not in own)
