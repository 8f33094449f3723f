"""From a YAML file and `key=value` arguments to a recipe's raw values."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mtnlg.errors import MtnlgError, suggestion
from mtnlg_train.recipe import UNIT_PAIRS, Draft

_SHIPPED = Path(__file__).parent / "recipes"
_LARGEST_RECIPE_BYTES = 1 << 22
# YAML 1.2's scalars. PyYAML follows 1.1, where 1e-4 is text, 010 is eight and 1:30 is ninety.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_REAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def find_recipe(name: str) -> Path:
    path = Path(name).expanduser()
    shipped = {file.stem: file for file in _SHIPPED.glob("*.yaml")}
    if path.exists() and not path.is_dir():
        return path
    if name in shipped:
        return shipped[name]
    if path.is_dir():
        raise MtnlgError(f"{path} is a folder. Name a recipe file, such as a run folder's recipe.yaml.")
    raise MtnlgError(f"'{name}' is neither a file nor a shipped recipe. {suggestion(name, shipped)}")


def read_recipe(path: Path, overrides: Sequence[str] = ()) -> Draft:
    mistakes: list[str] = []
    values = _parse(_text(path), str(path), mistakes)
    if not isinstance(values, dict):
        raise MtnlgError(f"{path} must hold `key: value` lines, such as `steps: 100`.")
    return with_overrides(path, values, overrides, mistakes)


def with_overrides(path: Path, values: dict[str, Any], overrides: Sequence[str], mistakes: Sequence[str] = ()) -> Draft:
    mistakes = list(mistakes)
    overridden = {override.partition("=")[0] for override in overrides if "=" in override}
    for key in (key for pair in UNIT_PAIRS if overridden.intersection(pair) for key in pair):
        values.pop(key, None)
    for override in overrides:
        try:
            _apply(override, values, mistakes)
        except MtnlgError as error:
            mistakes.append(str(error))
    return Draft(path, values, mistakes)


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_LARGEST_RECIPE_BYTES + 1)
    if len(data) > _LARGEST_RECIPE_BYTES:
        raise MtnlgError(f"{path} is too large to be a recipe. Name data files inside a recipe, or as data=FILE.")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MtnlgError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def _parse(text: str, origin: str, mistakes: list[str]) -> Any:
    converted: dict[yaml.Node, Any] = {}  # Aliases are shared, not expanded.

    def convert(node: yaml.Node) -> Any:
        if node not in converted:
            if isinstance(node, yaml.MappingNode):
                converted[node] = mapping(node)
            elif isinstance(node, yaml.SequenceNode):
                converted[node] = [convert(item) for item in node.value]
            else:
                converted[node] = node.value if getattr(node, "style", None) else _scalar(node.value)
        return converted[node]

    def mapping(node: yaml.MappingNode) -> dict[str, Any]:
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise MtnlgError(f"{origin}, line {line}: a key must be a plain word.")
            if key.value in lines:
                mistakes.append(f"{key.value}: given twice, on lines {lines[key.value]} and {line}. Keep one.")
            values[key.value], lines[key.value] = convert(value), line
        return values

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return None if root is None else convert(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = " ".join(filter(None, [error.context, error.problem]))
        raise MtnlgError(
            f"{origin}{line}: not valid YAML ({cause}). Indent with spaces, and put a space after each colon."
        ) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise MtnlgError(f"{origin}: not valid YAML ({str(error).splitlines()[0]}).") from error


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _REAL.fullmatch(text) else text


def _apply(override: str, values: dict[str, Any], mistakes: list[str]) -> None:
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise MtnlgError(f"'{override}' is not of the form key=value.")
    value = _parse(text, f"'{override}'", mistakes)
    names = key.split(".")
    if names[0] == "data" and len(names) > 1 and names[1].isdecimal() and values.get("data") is not None:
        # A lone source is short for a list of one, and a path for a mapping.
        sources = values["data"] if isinstance(values["data"], list) else [values["data"]]
        values["data"] = [dict(item) if isinstance(item, dict) else {"path": item} for item in sources]
    holder: Any = values
    for depth, name in enumerate(names):
        place: str | int = name
        if isinstance(holder, list) and name.isdecimal() and int(name) < len(holder):
            place = int(name)
        elif not isinstance(holder, dict):
            parent = ".".join(names[:depth])
            raise MtnlgError(f"{key}: {parent} has no part '{name}'. Give all of it, as {parent}=...")
        if depth == len(names) - 1:
            holder[place] = value
        else:
            holder = holder.setdefault(place, {}) if isinstance(holder, dict) else holder[place]
