"""What a chat template can write, found by rendering small conversations: its source does not show it."""

from __future__ import annotations

import contextlib
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from mtnlg.errors import MtnlgError
from mtnlg.text.reply_forms import CALL_FORMS, HERMES, REASONING_FORMS, CallForm, ReasoningForm

if TYPE_CHECKING:
    from mtnlg.text.chat_template import ChatTemplate

Json = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
NO_PARAMETERS: Json = {"type": "object", "properties": {}}

_SOUGHT = "Zq7"
_QUESTION = {"role": "user", "content": "Ready?"}
_REPLY = {"role": "assistant", "content": "Quite"}
_SYSTEM = {"role": "system", "content": _SOUGHT}
_TOOL: Json = {"type": "function", "function": {"name": "look", "description": _SOUGHT, "parameters": NO_PARAMETERS}}
_NULLABLE = {"type": "object", "properties": {"at": {"type": ["integer", "null"]}, "near": {}}}
_CALLS = [
    {"id": f"abcdefgh{number}", "type": "function", "function": {"name": "look", "arguments": {"at": number}}}
    for number in (1, 2)
]


class TemplateTraits:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def own_form(self) -> CallForm | None:
        """Many templates mention a marker, yet drop the tools or the calls, or write calls in a form of their own."""
        if _SOUGHT not in self._text([_QUESTION], [_TOOL]):
            return None
        return next((form for form in CALL_FORMS if self._writes_calls(form, [_TOOL])), None)

    @cached_property
    def call_form(self) -> CallForm:
        """The form in which the model is to call. It has no separator if the template takes one call a turn."""
        if (form := self.own_form) is None:
            return HERMES
        one, two = (self._text(_calling(count), [_TOOL]).count("look") for count in (1, 2))
        return form if two > one else form._replace(separator=None)

    @cached_property
    def writes_calls_without_tools(self) -> bool:
        """A request with no tools may get another of the model's templates."""
        return self.own_form is not None and self._writes_calls(self.own_form, None)

    @cached_property
    def writes_text_beside_calls(self) -> bool:
        question, call, result = _calling(1)
        return _REPLY["content"] in self._text([question, call | _REPLY, result], [_TOOL])

    @cached_property
    def takes_bare_tools(self) -> bool:
        return bool(self._text([_QUESTION], [{"type": "function", "function": {"name": "look"}}]))

    def lists(self, tools: list[Json]) -> bool:
        """Whether it writes these tools in a known form. Hermes's own template fails on a type such as null."""
        if self.own_form != HERMES or self._takes_any_schema:
            return self.own_form is not None
        return bool(self._text([_QUESTION], tools))

    @cached_property
    def _takes_any_schema(self) -> bool:
        return bool(self._text([_QUESTION], [_TOOL | {"function": _TOOL["function"] | {"parameters": _NULLABLE}}]))

    @cached_property
    def takes_system(self) -> bool:
        return _SOUGHT in self._text([_SYSTEM, _QUESTION])

    @cached_property
    def drops_system_unless_user_is_last(self) -> bool:
        text = self._text([_SYSTEM, _QUESTION, _REPLY])
        return bool(text) and _SOUGHT not in text

    def takes_no_user(self, has_tools: bool) -> bool:
        return self._text([_SYSTEM], [_TOOL] if has_tools else None).count(_SOUGHT) > has_tools

    def takes_reply_first(self, has_tools: bool) -> bool:
        """Llama's template writes the tools into the first message, as if that were always the user's."""
        if not has_tools:
            return bool(self._text([_REPLY, _QUESTION]))
        chat = [*_calling(1), _REPLY, _QUESTION]
        return self._text(chat[1:], [_TOOL]).count("look") >= self._text(chat, [_TOOL]).count("look")

    @cached_property
    def takes_later_system(self) -> bool:
        return self._text([_SYSTEM, _QUESTION, _REPLY, _SYSTEM, _QUESTION]).count(_SOUGHT) == 2

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return bool(self._text([_QUESTION, _QUESTION]))

    @cached_property
    def takes_empty_reply(self) -> bool:
        return bool(self._text([_QUESTION, _REPLY | {"content": ""}, _QUESTION]))

    @cached_property
    def reasoning_key(self) -> str:
        """The key under which the template reads a message's reasoning, or else the usual one."""
        written = (key for key in REASONING_KEYS if _SOUGHT in self._text([_QUESTION, _REPLY | {key: _SOUGHT}]))
        return next(written, REASONING_KEYS[0])

    @cached_property
    def reasoning_form(self) -> ReasoningForm | None:
        """Most templates write no reasoning unless a message has some, so here the source must tell."""
        return next((form for form in REASONING_FORMS if any(map(self._template.source.__contains__, form))), None)

    def nearest_effort(self, wanted: str) -> str:
        """Templates know only some levels of reasoning, and refuse the others. Of two as near, it is the higher."""
        by_distance = sorted(enumerate(EFFORTS), key=lambda each: (abs(each[0] - EFFORTS.index(wanted)), -each[0]))
        for _, effort in by_distance:
            with contextlib.suppress(MtnlgError):
                self._template.render([_QUESTION], chat_template_kwargs={"reasoning_effort": effort})
                return effort
        return wanted

    def _writes_calls(self, form: CallForm, tools: list[Json] | None) -> bool:
        text = "".join(self._text(_calling(1), tools).split())
        written = "".join(form.write(_CALLS[:1]).split())
        is_wrapped = form.is_bare and f"{written}</tool" in text  # The same JSON inside a tag is another form.
        return written in text and "Result0" in text and not is_wrapped

    def _text(self, messages: list[Any], tools: list[Json] | None = None) -> str:
        try:
            return self._template.render(messages, tools, add_generation_prompt=False)
        except MtnlgError:
            return ""


traits_of = lru_cache(maxsize=8)(TemplateTraits)


def _calling(count: int) -> list[Json]:
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result{number}"}
        for number, call in enumerate(_CALLS[:count])
    ]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": _CALLS[:count]}, *results]
