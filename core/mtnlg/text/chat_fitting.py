"""Rewrites what a chat template would refuse or drop, for serving and for training alike. The rest is left as it is."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import TYPE_CHECKING

from mtnlg.text.reply_forms import REASONING_FORMS
from mtnlg.text.template_traits import Json, TemplateTraits, traits_of
from mtnlg.text.tool_calls import with_tools

if TYPE_CHECKING:
    from mtnlg.text.chat_template import ChatTemplate


def fit_to_template(
    template: ChatTemplate, messages: list[Json], tools: list[Json] | None, may_call: bool = True
) -> tuple[list[Json], list[Json] | None]:
    """The messages and tools to render. Every message has text as its content, and calls have objects as arguments."""
    traits = traits_of(template)
    messages, tools = with_tools(traits, messages, tools or [], may_call)
    if any("tool_calls" in message for message in messages) and not traits.writes_text_beside_calls:
        messages = list(_with_text_apart_from_calls(messages))
    fitted = _with_system_fitted(traits, messages)
    if fitted is not messages or not traits.takes_repeated_roles:
        fitted = list(_joined(fitted))
    if not traits.takes_repeated_roles:
        fitted = list(_with_replies_to_results(_without_replies_before_calls(traits, fitted)))
    fitted = _with_user_first(traits, fitted, bool(tools))
    return [_fitted(traits, message) for message in fitted], tools


def _with_system_fitted(traits: TemplateTraits, messages: list[Json]) -> list[Json]:
    """A system message that the template has no place for becomes the user's."""
    places = [index for index, message in enumerate(messages) if message["role"] == "system"]
    if not places:
        return messages
    is_dropped = messages[-1]["role"] != "user" and traits.drops_system_unless_user_is_last
    has_place = traits.takes_system and not is_dropped
    if has_place and (places == [0] or traits.takes_later_system):
        return messages
    kept = list(takewhile(_is_system, messages)) if has_place else []
    return kept + [each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(kept) :]]


def _with_user_first(traits: TemplateTraits, messages: list[Json], has_tools: bool) -> list[Json]:
    """An app's greeting, or a history whose start was trimmed, gets an empty question if the template needs one."""
    start = len(list(takewhile(_is_system, messages)))
    if any(message["role"] == "user" for message in messages):
        is_taken = messages[start]["role"] == "user" or traits.takes_reply_first(has_tools)
    else:
        is_taken = traits.takes_no_user(has_tools) and (start == len(messages) or traits.takes_reply_first(has_tools))
    return messages if is_taken else [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def _is_system(message: Json) -> bool:
    return bool(message["role"] == "system")


def _joined(messages: list[Json]) -> Iterator[Json]:
    """Neighbours of one role become one message."""
    for role, group in groupby(messages, lambda message: "tool" if "tool_calls" in message else message["role"]):
        run = list(group)
        yield from run if role == "tool" else [run[-1] | {"content": "\n\n".join(each["content"] for each in run)}]


def _with_text_apart_from_calls(messages: list[Json]) -> Iterator[Json]:
    """Text beside a past call becomes a reply before it. The last message stays whole, as training may learn it."""
    closings = tuple(form.closing for form in REASONING_FORMS)  # Past reasoning is the template's to drop.
    for message in messages[:-1]:
        if "tool_calls" in message and (text := message["content"].strip()) and not text.endswith(closings):
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": ""}
        yield message
    yield messages[-1]


def _without_replies_before_calls(traits: TemplateTraits, messages: list[Json]) -> list[Json]:
    """Where roles must alternate, a reply ends the turn. So it joins a past call, or an empty question parts them."""
    fitted: list[Json] = []
    for message in messages[:-1]:
        if "tool_calls" in message and fitted and fitted[-1]["role"] == "assistant" and "tool_calls" not in fitted[-1]:
            if traits.writes_text_beside_calls or not fitted[-1]["content"].strip():
                reply = fitted.pop()
                message = (
                    reply | message | {"content": "\n\n".join(filter(None, [reply["content"], message["content"]]))}
                )
            else:
                fitted.append({"role": "user", "content": ""})
        fitted.append(message)
    return fitted + messages[-1:]


def _with_replies_to_results(messages: list[Json]) -> Iterator[Json]:
    """Where roles must alternate, calls and results do not count as the assistant's turn."""
    for index, message in enumerate(messages):
        if index and message["role"] == "user" and messages[index - 1]["role"] == "tool":
            yield {"role": "assistant", "content": ""}
        yield message


def _fitted(traits: TemplateTraits, message: Json) -> Json:
    if "reasoning_content" in message:
        message = message | {traits.reasoning_key: message["reasoning_content"]}
    is_empty = message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
    return message | {"content": " "} if is_empty and not traits.takes_empty_reply else message
