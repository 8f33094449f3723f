"""Serves GPT, Llama and BERT models over HTTP and gRPC, and to Python as `LLM`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtnlg_serve.llm import LLM
    from mtnlg_serve.replies import ChatReply, Reply, Score

__all__ = ["LLM", "ChatReply", "Reply", "Score"]


def __getattr__(name: str) -> Any:
    # On demand, so that `mtnlg-serve --help` and the workers do not pay for these imports.
    if name in __all__:
        return getattr(import_module("mtnlg_serve.llm" if name == "LLM" else "mtnlg_serve.replies"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
