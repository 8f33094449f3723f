"""An on-disk cache of the model's responses, from which an interrupted evaluation resumes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg_data.tables import Row

_VERSION = 1
_START = b'\n{"version": '


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class ResponseCache:
    """Keyed by model and request, so a change to either never returns a stale response."""

    def __init__(self, path: Path, model: Any) -> None:
        self._path, self._model = path, json_hash(model)
        self._responses: dict[str, Row] = {}
        content = path.read_bytes() if path.is_file() else b""
        if path.is_dir() or not _START.startswith(content[: len(_START)]):  # It is appended to, and then deleted.
            raise MtnlgError(f"{path} is in the way of this evaluation's progress file. Move it, or change --out.")
        for line in content.splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A line that a kill cut short.
                if (entry := json.loads(line))["version"] == _VERSION:
                    self._responses |= entry["responses"]

    def _key(self, request: Any) -> str:
        return json_hash([self._model, request])

    def get(self, request: Any) -> Row | None:
        return self._responses.get(self._key(request))

    def add(self, requests: Sequence[Any], responses: Sequence[Row]) -> None:
        new = dict(zip(map(self._key, requests), responses, strict=True))
        self._responses |= new
        with self._path.open("a") as file:
            file.write("\n" + json.dumps({"version": _VERSION, "responses": new}))
