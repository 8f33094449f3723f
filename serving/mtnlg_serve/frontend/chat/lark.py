"""Pieces of llguidance's dialect of Lark, in which users' text stays text."""

from __future__ import annotations

import json

ANY_TEXT = "/(?s:.*)/"
ANY_SPACE = r"/[ \t\r\n]*/"


def literal(text: str) -> str:
    return json.dumps(text)


def without(text: str) -> str:
    """Any text that does not contain `text`."""
    return f"~({ANY_TEXT} {literal(text)} {ANY_TEXT})"


def unanchored(pattern: str) -> str:
    """Without a `^` at its start and a `$` at its end."""
    inner = pattern.removeprefix("^")
    return inner if _ends_in_escape(inner[:-1]) else inner.removesuffix("$")


def regex(pattern: str, ascii_classes: str = "d") -> str:
    """A terminal that matches all of its text."""
    from llguidance import regex_to_lark  # Only a request with a pattern pays for the import.

    if _ends_in_escape(pattern):
        raise ValueError("the pattern ends with a backslash")
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else literal("")


def _ends_in_escape(pattern: str) -> bool:
    return (len(pattern) - len(pattern.rstrip("\\"))) % 2 == 1
