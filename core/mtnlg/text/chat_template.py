"""Renders a model's chat template as transformers does, in a sandbox."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mtnlg.errors import MtnlgError

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_CUT = secrets.token_hex(12)  # Marks where a continued message ends.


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
            self.source = "\n".join(sources.values())
            for_tools = sources.get("tool_use", sources["default"])
            self._plain, self._for_tools = map(environment.from_string, (sources["default"], for_tools))
        except (TemplateError, KeyError, TypeError) as error:
            message = f"the model's chat template is not valid ({error!r}). Correct it in the model's folder."
            raise MtnlgError(message) from None

    def render(
        self,
        messages: list[Any],
        tools: list[Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The text ends where the assistant's next message begins, or inside the final message if that is continued.

        `chat_template_kwargs` are more variables for the template. Those that are `reserved` have no effect.
        """
        template = self._for_tools if tools else self._plain
        if continue_final_message:
            messages = [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}{_CUT} "}]
        variables = {name: value for name, value in (chat_template_kwargs or {}).items() if not self.reserved(name)}
        variables |= {"messages": messages, "tools": tools}
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        try:
            text = template.render({"documents": None} | variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise MtnlgError(f"the model's chat template refuses them ({str(error)[:300]}).") from None
        if not continue_final_message:
            return text
        before, found, after = text.rpartition(_CUT)
        if not found:
            raise MtnlgError(
                "the model's chat template leaves out the final message's text, so it cannot be continued."
            )
        return before if after.startswith(" ") else before.rstrip()  # The template trims messages.

    def reserved(self, variable: str) -> bool:
        """Whether the conversation, the tokenizer or the sandbox gives this variable its value."""
        return variable in _OWN_VARIABLES or variable in self._plain.globals or variable.endswith("_token")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own `tojson` escapes HTML, and transformers' does not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
