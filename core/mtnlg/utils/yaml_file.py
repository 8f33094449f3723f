"""Reads the YAML that users write: recipes and curation configs."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from mtnlg.errors import MtnlgError

_LARGEST_BYTES = 1 << 22
# YAML 1.2's scalars. PyYAML follows 1.1, where 1e-4 is text, 010 is eight and 1:30 is ninety.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_REAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def yaml_text(path: Path, if_too_large: str) -> str:
    """`if_too_large` ends the sentence that refuses a data file given by mistake."""
    with path.open("rb") as file:
        data = file.read(_LARGEST_BYTES + 1)
    if len(data) > _LARGEST_BYTES:
        raise MtnlgError(f"{path} is too large to be {if_too_large}")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MtnlgError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error


def parse_yaml(text: str, origin: str, mistakes: list[str]) -> Any:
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
