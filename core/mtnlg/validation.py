"""Turns pydantic's errors into sentences."""

from __future__ import annotations

from pydantic import ValidationError


def describe(error: ValidationError, limit: int = 5) -> str:
    """The first few mistakes, each as `field: problem`."""
    mistakes = []
    for item in error.errors()[:limit]:
        field, problem = ".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")
        mistakes.append(f"{field}: {problem}" if field else problem)
    return "; ".join(mistakes)
