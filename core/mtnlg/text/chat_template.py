"""Renders a model's chat template as transformers does, in a sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mtnlg.errors import MtnlgError


class _Generation(Extension):
    """Templates mark the assistant's text with this tag, for training. Here it only keeps its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` is the tokenizer's: `chat_template`, and the special tokens by role."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        environment.globals |= {role: token for role, token in settings.items() if role.endswith("_token")}
        given = settings["chat_template"]
        try:
            sources = {"default": given} if isinstance(given, str) else {x["name"]: x["template"] for x in given}
            for_tools = sources.get("tool_use", sources["default"])
            self._plain, self._for_tools = map(environment.from_string, (sources["default"], for_tools))
        except (TemplateError, KeyError, TypeError) as error:
            message = f"the model's chat template is not valid ({error!r}). Correct it in the model's folder."
            raise MtnlgError(message) from None

    def render(self, messages: list[Any], tools: list[Any] | None = None, add_generation_prompt: bool = True) -> str:
        """With `add_generation_prompt`, the text ends where the assistant's next message begins."""
        template = self._for_tools if tools else self._plain
        try:
            return template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise MtnlgError(f"the model's chat template refuses them ({str(error)[:300]}).") from None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own `tojson` escapes HTML, and transformers' does not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
