"""Reads and writes YAML 1.2: recipes and curation configs. In YAML 1.1, 1e-4 would be text and 010 would be eight."""

from __future__ import annotations

import io
import sys
import warnings
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError, YAMLWarning

from mtnlg.errors import MtnlgError
from mtnlg.utils.text_files import read_text

_MAX_CHARACTERS = 1 << 22
_MAX_REPEATED_CHARACTERS, _NODE_SIZE = 1 << 18, 8
# Other scalars, such as dates, stay text.
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}


def yaml_text(path: Path, if_too_large: str) -> str:
    """`if_too_large` ends the sentence that refuses a data file given in a config's place."""
    if len(text := read_text(path, _MAX_CHARACTERS + 1)) > _MAX_CHARACTERS:
        raise MtnlgError(f"{path} is too large to be {if_too_large}")
    return text


def parse_yaml(text: str, origin: str, errors: list[str]) -> Any:
    """Keys are always text. A duplicate key is appended to `errors`, to be reported with the caller's own."""
    yaml = YAML(typ="safe", pure=True)

    @cache
    def expanded_size(node: Node) -> int:
        """What validating or printing it would cost, with every alias followed."""
        if isinstance(node, ScalarNode):
            return _NODE_SIZE + len(node.value)
        children = node.value if isinstance(node, SequenceNode) else chain.from_iterable(node.value)
        return _NODE_SIZE + sum(map(expanded_size, children))

    @cache  # Aliases are shared, not expanded.
    def construct(node: Node) -> Any:
        if isinstance(node, SequenceNode):
            return [construct(item) for item in node.value]
        if not isinstance(node, MappingNode):
            return yaml.constructor.construct_object(node) if node.tag in _TYPED_TAGS else node.value
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise MtnlgError(f"{origin}, line {line}: a key must be a plain word.")
            if key.value in lines:
                errors.append(f"{key.value}: given twice, on lines {lines[key.value]} and {line}. Keep one.")
            values[key.value], lines[key.value] = construct(value), line
        return values

    try:
        with warnings.catch_warnings(action="ignore", category=YAMLWarning):  # About valid YAML: a reused anchor.
            root = yaml.compose(text)
        if root is not None and expanded_size(root) > _NODE_SIZE * len(text) + _MAX_REPEATED_CHARACTERS:
            raise MtnlgError(f"{origin}: its aliases (*name) repeat far too much. Write the values out.")
        return None if root is None else construct(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = " ".join(filter(None, [error.context, error.problem]))
        raise MtnlgError(
            f"{origin}{line}: not valid YAML ({cause}). Indent with spaces, and put a space after each colon."
        ) from error
    except (YAMLError, RecursionError, ValueError, LookupError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise MtnlgError(f"{origin}: not valid YAML ({cause}).") from error


def dump_yaml(values: Any) -> str:
    """Block-style ASCII, with keys in their own order, which `parse_yaml` reads back as `values`."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = yaml.allow_unicode = yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = sys.maxsize
    yaml.dump(values, text)
    return text.getvalue()
