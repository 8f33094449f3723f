"""Finds the files that a config names."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import printable
from mtnlg.utils.files import user_path
from mtnlg_data.records.files import files_under, require_file
from mtnlg_data.records.splits import left_out_note, of_split, without_descriptions


def find_files(patterns: Sequence[str], key: str, out: Path, for_training: bool = True) -> list[Path]:
    """Files, folders and globs, each sorted by path. Hidden files and the corpus in `out` are left out.

    With `for_training`, so are a data set's README and its held-out splits.
    """
    found: dict[Path, Path] = {}
    out = out.resolve()
    for pattern in patterns:
        named = user_path(pattern)
        matches = [named] if named.exists() else map(Path, glob.iglob(str(named), recursive=True))  # noqa: PTH207
        # Path.resolve would raise at a link to itself, which require_file reports.
        files = {file: Path(os.path.realpath(file)) for match in matches for file in files_under(match)}
        inputs = sorted(file for file, real in files.items() if not real.is_relative_to(out))
        if files and not inputs:
            raise MtnlgError(f"{key}: {pattern} lies inside the output folder. Choose another `out`.")
        if not inputs:
            raise MtnlgError(f"{key}: there is no file at {pattern}. Paths start from the working folder.")
        if for_training:
            inputs = without_descriptions(inputs)
            for note in left_out_note(inputs, "train"):
                print(printable(f"{key}: {note}"), file=sys.stderr)
            inputs = of_split(inputs, "train")
        for file in inputs:
            require_file(file)
            found.setdefault(files[file], file)
    return list(found.values())
