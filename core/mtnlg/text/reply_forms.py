"""The forms in which models write tool calls and reasoning, for serving and for training alike."""

from __future__ import annotations

import json
from typing import Any, NamedTuple


class ArgumentTags(NamedTuple):
    """Arguments that come one by one: a string bare, and any other value as JSON."""

    before_key: str
    after_key: str
    closing: str
    gap: str  # After each argument.


class CallForm(NamedTuple):
    """Calls are `start`, then each `before_name NAME after_name ARGUMENTS closing` with `separator` between, and `end`.

    The first call begins with `marker`, unless that is optional.
    """

    name: str
    marker: str
    before_name: str
    after_name: str
    closing: str
    start: str = ""
    separator: str | None = ""  # None if a turn has one call.
    end: str = ""
    tags: ArgumentTags | None = None  # None if the arguments are one JSON object.
    id_length: int | None = None  # If ids must have just so many letters and digits.
    id_after_name: str = ""  # With `{}` for the id, which the model may leave out.
    id_after_arguments: str = ""
    also_before_name: tuple[str, ...] = ()  # What models write in place of `before_name`, though no template does.

    @property
    def is_bare(self) -> bool:
        return not (self.start + self.before_name).startswith(self.marker)

    @property
    def markers(self) -> tuple[str, ...]:
        """What begins calls even after text. Bare JSON there is only text."""
        return (self.marker,) if self.is_bare else (self.marker, *self.also_before_name)

    def write(self, calls: list[dict[str, Any]]) -> str:
        """`calls` are in OpenAI's form, with their arguments as objects."""
        return self.start + (self.separator or "").join(map(self._call, calls)) + self.end

    def _call(self, call: dict[str, Any]) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if tags := self.tags:
            values = ((key, value if isinstance(value, str) else _json(value)) for key, value in arguments.items())
            text = "".join(f"{tags.before_key}{key}{tags.after_key}{x}{tags.closing}{tags.gap}" for key, x in values)
        else:
            text = _json(arguments)
        first_id, last_id = (place.format(call["id"]) for place in (self.id_after_name, self.id_after_arguments))
        return f"{self.before_name}{name}{first_id}{self.after_name}{text}{last_id}{self.closing}"


class ReasoningForm(NamedTuple):
    opening: str
    closing: str


HERMES = CallForm(
    "hermes", "<tool_call>", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", separator="\n"
)
_MISTRAL = CallForm("mistral", "[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]", "", id_length=9)
CALL_FORMS = (
    HERMES,
    CallForm(
        "qwen-xml",
        "<tool_call>",
        "<tool_call>\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        separator="\n",
        tags=ArgumentTags("<parameter=", ">\n", "\n</parameter>", "\n"),
        also_before_name=("<function=",),
    ),
    CallForm(
        "mistral-list",
        "[TOOL_CALLS]",
        '{"name": "',
        '", "arguments": ',
        "}",
        start="[TOOL_CALLS][",
        separator=", ",
        end="]",
        id_length=9,
        id_after_arguments=', "id": "{}"',
    ),
    _MISTRAL,
    _MISTRAL._replace(name="mistral-call-id", id_after_name="[CALL_ID]{}"),
    CallForm(
        "llama3",
        "<|python_tag|>",
        '{"name": "',
        '", "parameters": ',
        "}",
        separator=None,
        also_before_name=('{"type": "function", "name": "',),
    ),
)
THINK = ReasoningForm("<think>", "</think>")
REASONING_FORMS = (THINK, ReasoningForm("[THINK]", "[/THINK]"), ReasoningForm("<seed:think>", "</seed:think>"))

# A tokenizer may have any of these as a special token, whose text a reply would otherwise lack.
MARKERS = frozenset(
    {"</tool_call>", "[ARGS]", "[CALL_ID]", "<function=", "</function>", "<parameter=", "</parameter>"}
    | {form.marker for form in CALL_FORMS}
    | {marker for form in REASONING_FORMS for marker in form}
)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
