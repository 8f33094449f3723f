"""What the protocols that are translated to chat share on the way in: field types, messages and errors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from mtnlg_serve.errors import BadRequest
from mtnlg_serve.frontend.openai.schemas import Json, RequestModel

BOUNDED = Field(max_length=4096, fail_fast=True)  # For any one list of messages or of their parts.
FEW = Field(max_length=128, fail_fast=True)  # For tools and the like.

Label = Annotated[str, Field(max_length=512)]


class TranslatedRequest(RequestModel):
    """The fields that go to chat under their own names. Chat checks their ranges."""

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None

    def chat_fields(self) -> Json:
        return {field: getattr(self, field) for field in TranslatedRequest.model_fields}


def or_text(item: Any, key: str, **fields: str) -> BeforeValidator:
    """Lets a text stand for a list of `item`, as the `key` of its only one.

    A union would do, but pydantic would report each mistake once for each branch.
    """

    def as_list(given: Any) -> Any:
        if not isinstance(given, str | list):
            raise ValueError("give a text or a list")
        return [{key: given, **fields}] if isinstance(given, str) else given

    return BeforeValidator(as_list, json_schema_input_type=str | Annotated[list[item], BOUNDED])


class ByType:
    """Annotates a union, and reads an object as the member that its `type` names. All else is refused with `advice`.

    pydantic's own discriminator would put the type into an error's path, and give no advice.
    """

    def __init__(self, advice: str, default: str | None = None, words: tuple[str, ...] = ()) -> None:
        """`default` is the type of an object with none, and `words` are the texts that may stand for an object."""
        self._advice, self._default, self._words = advice, default, words

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        models: list[Any] = [member for member in get_args(union) or (union,) if isinstance(member, type)]
        members = {kind: model for model in models for kind in get_args(model.model_fields["type"].annotation)}

        def read(given: Any) -> Any:
            if given in self._words:
                return given
            if isinstance(given, dict):
                kind = self._default if given.get("type") is None else given["type"]
                if isinstance(kind, str) and kind in members:
                    return members[kind].model_validate(given)
            raise ValueError(self._advice)

        return core_schema.no_info_before_validator_function(read, handler(union))


@contextmanager
def own_field_names(names: Mapping[str, str]) -> Iterator[None]:
    """Renames the field in an error of chat's. The path below it is dropped, since its indexes are chat's too."""
    try:
        yield
    except BadRequest as error:
        if error.field and error.field in names:
            error.args = (re.sub(rf"^{error.field}[^\s:]*", names[error.field], str(error)),)
            error.field = names[error.field]
        raise


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


class Conversation:
    """Gathers texts, thinking, calls and their results into chat's messages."""

    def __init__(self, joined_roles: set[str]) -> None:
        """Neighbours that share one of `joined_roles` become one message."""
        self._joined_roles = joined_roles
        self._turns: list[Json] = []

    def add_text(self, role: str, texts: list[str]) -> None:
        self._turn(role)["content"] += texts

    def add_thinking(self, texts: list[str]) -> None:
        self._turn("assistant").setdefault("reasoning_content", []).extend(texts)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def messages(self) -> list[Json]:
        return [
            turn | {key: "\n".join(filter(None, turn[key])) for key in turn.keys() & {"content", "reasoning_content"}}
            for turn in self._turns
        ]

    def _turn(self, role: str) -> Json:
        if not (self._turns and self._turns[-1]["role"] == role and role in self._joined_roles):
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]
