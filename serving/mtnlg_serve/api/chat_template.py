"""A model's chat template, whose faults are blamed on a request's field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mtnlg.chat import template
from mtnlg_serve.api.chat_literal import blaming
from mtnlg_serve.api.chat_tools import TAG


class ChatTemplate:
    def __init__(self, settings: Mapping[str, Any], field: str) -> None:
        with blaming(field):
            self._template = template.ChatTemplate(settings)
        source = self._template.source_for_tools
        self.knows_tools = TAG in source and "tools" in source  # In the one form that replies are held to.

    def render(self, messages: list[Any], tools: list[Any] | None, field: str) -> str:
        with blaming(field):
            return self._template.render(messages, tools)
