"""Which files hold a Hugging Face model's tensors."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError, safe_open

from mtnlg.errors import MtnlgError
from mtnlg.files import read_json_object

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(folder: Path) -> list[str]:
    return sorted(set(weight_map(folder).values())) or [WEIGHTS]


def stored_keys(folder: Path) -> list[str]:
    """The tensors' names, without importing torch. Reporting a missing or damaged file is left to the reader."""
    if places := weight_map(folder):
        return list(places)
    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError):
        return []


def weight_map(folder: Path) -> dict[str, str]:
    """The file of each tensor; empty for a model in one file."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return {}
    places = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) and x == Path(x).name for x in places.values()):
        raise MtnlgError(f"{folder / INDEX}: weight_map must give the name of a file in this folder for each tensor.")
    return places
