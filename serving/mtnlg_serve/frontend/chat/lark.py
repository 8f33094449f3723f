"""Pieces of llguidance's dialect of Lark, in which users' text stays text."""

from __future__ import annotations

import json

ANY_TEXT = "/(?s:.*)/"
SPACE = " \t\r\n"
ANY_SPACE = r"/[ \t\r\n]*/"


def literal(text: str) -> str:
    return json.dumps(text)


def without(text: str) -> str:
    """Any text that does not contain `text`."""
    return f"~({ANY_TEXT} {literal(text)} {ANY_TEXT})"


def regex(pattern: str, ascii_classes: str = "d") -> str:
    """A terminal that matches all of its text."""
    from llguidance import regex_to_lark  # Only a request with a pattern pays for the import.

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("the pattern ends with a backslash")
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else literal("")
