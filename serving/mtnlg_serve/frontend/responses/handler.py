"""Words a chat's reply as a response, or as its stream of events."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import to_json

from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.detokenizer import TokenBytes
from mtnlg_serve.frontend.openai.schemas import Json
from mtnlg_serve.frontend.output_processor import TokenUsage
from mtnlg_serve.frontend.responses import replies
from mtnlg_serve.frontend.responses.replies import OutputPart, ResponseEvent, ResponseObject, ResponseSettings, Status
from mtnlg_serve.frontend.responses.request import (
    CHAT_FIELDS,
    ResponsesRequest,
    chat_body,
    namespaced_functions,
    read_request,
)
from mtnlg_serve.frontend.translated_reply import Part, TranslatedHandler

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}


class _TextForm(NamedTuple):
    """The names under which one kind of text is streamed."""

    type: Any
    part_events: str
    text_events: str
    index_field: str


_ANSWER = _TextForm("output_text", "content_part", "output_text", "content_index")
_THINKING = _TextForm("reasoning_text", "content_part", "reasoning_text", "content_index")
_SUMMARY = _TextForm("summary_text", "reasoning_summary_part", "reasoning_summary_text", "summary_index")


class ResponsesHandler(TranslatedHandler):
    chat_fields = CHAT_FIELDS

    def __init__(self, body: Json, model: str, token_bytes: TokenBytes) -> None:
        params = read_request(body)
        super().__init__(chat_body(params), params.max_output_tokens, model, token_bytes)
        self._settings, self._created = _settings(params), int(time.time())
        # A client that asks for a summary shows only that.
        wants_summary = params.reasoning and (params.reasoning.summary or params.reasoning.generate_summary)
        self._forms = {"text": _ANSWER, "thinking": _SUMMARY if wants_summary else _THINKING}
        self._numbers = itertools.count()
        self._namespaced = namespaced_functions(params)

    def error_event(self, error: Json) -> ResponseEvent:
        """The API has the error's fields in the event, but the openai package raises only if they are in `error`."""
        fields = {name: error[name] for name in ("code", "message", "param")}
        return ResponseEvent(type="error", sequence_number=next(self._numbers), error=error, **fields)

    def _whole(self, usage: TokenUsage) -> ResponseObject:
        counts = replies.ResponseUsage(
            input_tokens=usage.prompt,
            input_tokens_details=replies.InputTokensDetails(cached_tokens=usage.cached, cache_write_tokens=0),
            output_tokens=usage.completion,
            output_tokens_details=replies.OutputTokensDetails(reasoning_tokens=self.chat.reasoning_tokens),
            total_tokens=usage.prompt + usage.completion,
        )
        return self._response(_status(self._parts[-1]), [self._item(part) for part in self._parts], counts)

    def _start(self, usage: TokenUsage) -> Iterator[ResponseEvent]:
        response = self._response("in_progress", [], None)
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def _open(self, part: Part) -> Iterator[ResponseEvent]:
        yield self._event("output_item.added", output_index=part.index, item=self._item(part, is_open=True))
        if form := self._forms.get(part.kind):
            yield self._event(f"{form.part_events}.added", **self._place(part), part=_output_part(form, ""))

    def _add(self, part: Part, text: str) -> Iterator[ResponseEvent]:
        yield self._text_event(part, "delta", delta=text)

    def _close(self, part: Part) -> Iterator[ResponseEvent]:
        if form := self._forms.get(part.kind):
            yield self._text_event(part, "done", text=part.text)
            yield self._event(f"{form.part_events}.done", **self._place(part), part=_output_part(form, part.text))
        else:
            yield self._text_event(part, "done", name=self._function(part)["name"], arguments=part.text)
        yield self._event("output_item.done", output_index=part.index, item=self._item(part))

    def _end(self, usage: TokenUsage) -> Iterator[ResponseEvent]:
        response = self._whole(usage)
        yield self._event(response.status, response=response)

    def _event(self, kind: str, **fields: Any) -> ResponseEvent:
        return ResponseEvent(type=f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _text_event(self, part: Part, stage: str, **fields: Any) -> ResponseEvent:
        form = self._forms.get(part.kind)
        if form is _ANSWER:
            fields["logprobs"] = ()
        subject = form.text_events if form else "function_call_arguments"
        return self._event(f"{subject}.{stage}", **self._place(part), **fields)

    def _place(self, part: Part) -> Json:
        place = {"output_index": part.index, "item_id": _item_id(part)}
        return place | {form.index_field: 0} if (form := self._forms.get(part.kind)) else place

    def _function(self, call: Part) -> Json:
        return self._namespaced.get(call.name, {"name": call.name})

    def _item(self, part: Part, is_open: bool = False) -> replies.OutputItem:
        common: Json = {"id": _item_id(part), "status": "in_progress" if is_open else _status(part)}
        if part.kind == "call":
            call: Json = {"call_id": part.call_id, **self._function(part), "arguments": part.text}
            return replies.OutputCall(type="function_call", **common, **call)
        form = self._forms[part.kind]
        texts = [] if is_open else [_output_part(form, part.text)]
        if form is _ANSWER:
            return replies.OutputMessage(type="message", **common, role="assistant", content=texts)
        summary, content = (texts, []) if form is _SUMMARY else ([], texts)
        return replies.OutputReasoning(type="reasoning", **common, summary=summary, content=content)

    def _response(
        self, status: Status, output: list[replies.OutputItem], usage: replies.ResponseUsage | None
    ) -> ResponseObject:
        details = replies.IncompleteDetails(reason="max_output_tokens") if status == "incomplete" else None
        return ResponseObject(
            id=f"resp_{self._id}",
            object="response",
            created_at=self._created,
            model=self._model,
            status=status,
            error=None,
            incomplete_details=details,
            output=output,
            usage=usage,
            store=False,
            **self._settings,
        )


def _settings(params: ResponsesRequest) -> Json:
    names = set(ResponseSettings.model_fields)
    defaults: Json = {"metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    settings: Json = (
        dict.fromkeys(sorted(names)) | defaults | params.model_dump(include=names, by_alias=True, exclude_unset=True)
    )
    settings["text"] = {"format": {"type": "text"}, **(settings["text"] or {})}
    for name, value in settings.items():
        try:
            to_json(value)
        except ValueError:  # Or it would fail only once the reply had been generated.
            raise bad_field(name, "it has a lone surrogate. Send valid Unicode.") from None
    return settings


def _item_id(part: Part) -> str:
    return f"{_ID_PREFIXES[part.kind]}_{part.id}"


def _status(part: Part) -> Status:
    return "incomplete" if part.is_cut else "completed"


def _output_part(form: _TextForm, text: str) -> OutputPart:
    if form is _ANSWER:
        return OutputPart(type=form.type, text=text, annotations=(), logprobs=())
    return OutputPart(type=form.type, text=text)
