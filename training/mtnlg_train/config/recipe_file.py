"""Reads a recipe's YAML file and applies the `key=value` overrides."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.utils.files import user_path
from mtnlg.utils.yaml_file import parse_yaml, yaml_text
from mtnlg_train.config.recipe import UNITS, RawRecipe

_SHIPPED = Path(__file__).parents[1] / "recipes"


def find_recipe(name: str) -> Path:
    path = user_path(name)
    shipped = {file.stem: file for file in _SHIPPED.glob("*.yaml")}
    if path.exists() and not path.is_dir():
        return path
    if name in shipped:
        return shipped[name]
    if path.is_dir():
        raise MtnlgError(f"{path} is a folder. Name a recipe file, such as a run folder's recipe.yaml.")
    raise MtnlgError(f"'{name}' is neither a file nor a shipped recipe. {suggestion(name, shipped)}")


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> RawRecipe:
    errors: list[str] = []
    text = yaml_text(path, "a recipe. Name data files inside a recipe, or as data=FILE.")
    values = parse_yaml(text, str(path), errors)
    if not isinstance(values, dict):
        raise MtnlgError(f"{path} must hold `key: value` lines, such as `steps: 100`.")
    return with_overrides(path, values, overrides, errors)


def with_overrides(
    path: Path, values: dict[str, Any], overrides: Sequence[str], errors: Sequence[str] = ()
) -> RawRecipe:
    errors = list(errors)
    overridden = {override.partition("=")[0] for override in overrides if "=" in override}
    for key in (key for units in UNITS if overridden.intersection(units) for key in units):
        values.pop(key, None)
    for override in overrides:
        try:
            _apply(override, values, errors)
        except MtnlgError as error:
            errors.append(str(error))
    return RawRecipe(path, values, errors)


def _apply(override: str, values: dict[str, Any], errors: list[str]) -> None:
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise MtnlgError(f"'{override}' is not of the form key=value.")
    value = parse_yaml(text, f"'{override}'", errors)
    names = key.split(".")
    if names[0] == "data" and len(names) > 1 and names[1].isdecimal() and values.get("data") is not None:
        # A lone source is short for a list of one, and a path for a mapping.
        sources = values["data"] if isinstance(values["data"], list) else [values["data"]]
        values["data"] = [dict(item) if isinstance(item, dict) else {"path": item} for item in sources]
    container: Any = values
    for depth, name in enumerate(names):
        slot: str | int = name
        if isinstance(container, list) and name.isdecimal() and int(name) < len(container):
            slot = int(name)
        elif not isinstance(container, dict):
            parent = ".".join(names[:depth])
            raise MtnlgError(f"{key}: {parent} has no part '{name}'. Give all of it, as {parent}=...")
        if depth == len(names) - 1:
            container[slot] = value
        else:
            container = container.setdefault(slot, {}) if isinstance(container, dict) else container[slot]
