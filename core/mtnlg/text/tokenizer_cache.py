"""Caches what transformers makes of a tokenizer's files, so that only their first use waits for it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers
import xxhash

from mtnlg.errors import MtnlgError
from mtnlg.text import auto_tokenizer
from mtnlg.utils.files import atomic_write, cache_folder

_unsaved: dict[Path, bytes] = {}  # Entries that the cache folder did not take.


def resolved(files: dict[str, bytes]) -> dict[str, Any]:
    """`auto_tokenizer.resolve` of a folder with just these files, so that nothing outside the key can matter."""
    key = xxhash.xxh3_128(Path(auto_tokenizer.__file__).read_bytes())
    hashes = {name: xxhash.xxh3_128_hexdigest(content) for name, content in files.items()}
    key.update(json.dumps([version("transformers"), tokenizers.__version__, hashes], sort_keys=True).encode())
    path = cache_folder("tokenizers") / key.hexdigest()
    if entry := _unsaved.get(path) or _read_entry(path):
        return json.loads(entry)
    result = _resolve(files)
    if "error" not in result:
        entry = json.dumps(result).encode()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(_checksum(entry) + b"\n" + entry)
        except OSError:
            _unsaved[path] = entry
    return result


def _checksum(entry: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(entry).encode()


def _read_entry(path: Path) -> bytes | None:
    with suppress(OSError):
        checksum, _, entry = path.read_bytes().partition(b"\n")
        if checksum == _checksum(entry):
            return entry
    return None


def _resolve(files: dict[str, bytes]) -> dict[str, Any]:
    try:
        with tempfile.TemporaryDirectory(prefix="mtnlg-tokenizer-") as temporary:
            folder, result = Path(temporary, "files"), Path(temporary, "result.json")
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
            if sys.modules.get("transformers"):  # The caller has paid for the import.
                return auto_tokenizer.resolve(folder)
            done = subprocess.run(
                [sys.executable, "-P", auto_tokenizer.__file__, folder, result],
                env=os.environ | {"HF_HUB_OFFLINE": "1", "TIKTOKEN_CACHE_DIR": "", "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
            if done.returncode:
                reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
                raise MtnlgError(f"transformers failed while reading a tokenizer ({reason}). Check its installation.")
            return json.loads(result.read_bytes())
    except OSError as error:
        raise MtnlgError(
            f"Reading a tokenizer needs a temporary folder ({error}). Set TMPDIR to one with room."
        ) from error
