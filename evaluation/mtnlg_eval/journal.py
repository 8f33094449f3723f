"""The responses so far, kept on disk so that an interrupted evaluation carries on."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtnlg_data.tables import Row

_VERSION = 1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class Journal:
    """A response is filed under its model and request, so a change to either can never bring back a stale one."""

    def __init__(self, path: Path, model: Any) -> None:
        self._path, self._model = path, digest(model)
        self._responses: dict[str, Row] = {}
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError, KeyError, TypeError):  # A line that a kill cut short.
                if (entry := json.loads(line))["version"] == _VERSION:
                    self._responses |= entry["responses"]

    def get(self, request: Any) -> Row | None:
        return self._responses.get(digest([self._model, request]))

    def add(self, requests: Sequence[Any], responses: Sequence[Row]) -> None:
        new = {digest([self._model, request]): response for request, response in zip(requests, responses, strict=True)}
        self._responses |= new
        with self._path.open("a") as file:
            file.write("\n" + json.dumps({"version": _VERSION, "responses": new}))
