"""Requests whose cost is a product of fields, none of which is beyond its own limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from soaking.mix import Json
from soaking.neighbour.cases import Case, numbered_keys, text_of
from soaking.neighbour.clients import SUCCESS, Manner
from soaking.neighbour.limits import FULL_BODY
from soaking.neighbour.routes import Route
from soaking.neighbour.schemas import REPLY_LIMIT, SERIAL, Repeat, alternatives, sample
from soaking.server import TIMEOUT

# The fields that multiply a reply's size, with the value to try where the schema has no maximum. Choices come last,
# so that the trials of the others are cheap.
_MULTIPLIERS = {
    **dict.fromkeys(("ignore_eos", "echo", "prompt_logprobs", "return_logprobs", "logprobs", "top_logprobs"), 20),
    **dict.fromkeys(("n", "samples", "num_return_sequences"), 128),
}
_PATIENT, _PAUSING, _LEAVING = Manner(patience=5), Manner(patience=5, pause=2), Manner(patience=0.5)


@dataclass
class Products:
    context: int
    vocabulary: int

    def of(self, route: Route) -> Iterator[Case]:
        plain, properties = route.plain or {}, route.schema.get("properties", {})
        has_texts = SERIAL in str(plain) or any(isinstance(value, Repeat) for value in plain.values())
        if not has_texts or any(isinstance(value, list) for value in plain.values()):  # Tensors have a twin route.
            return
        # A prompt may also be a list of prompts.
        lists = (
            (name, each) for name in plain for each in alternatives(properties[name])[1:] if each["type"] == "array"
        )
        bases = [plain, *(plain | {name: sample(option, name)} for name, option in lists)]
        fitting = self.context // 2  # In bytes, so that it is fewer tokens.
        if multipliers := _accepted_multipliers(route, plain):
            yield from self._large_replies(route, bases, fitting, multipliers)
        shapes = [
            (fitting, 128),
            (250_000, 128),
            (8, 65_536),
            (8, 4096),
            (250_000, 16),
            (250_000, 64),
            (8000, 2048),
            (1000, 2048),
        ]
        for base, (size, count) in product(bases, shapes):
            request, about = partial(_enlarged, base, size, count), f"texts of {size:,} bytes, lists of {count:,}"
            yield Case(route, "bulk", about, request)
            yield Case(route, "bulk", f"{about}, and the client leaves", request, _LEAVING)
            if "logit_bias" in properties:
                bias = {"logit_bias": numbered_keys(self.vocabulary, 1)}
                yield Case(route, "bulk", f"{about}, a full logit_bias", partial(_built_with, request, bias))

    def _large_replies(self, route: Route, bases: list[Json], size: int, multipliers: Json) -> Iterator[Case]:
        def request(base: Json, count: int, new_tokens: int) -> Json:
            long = _enlarged(base, size // count if "messages" in base else size, count)
            return _with_options(long, multipliers, new_tokens)

        named = ", ".join(f"{name}={value}" for name, value in multipliers.items())
        for base, count, new_tokens in product(bases, (1, 4, 128), (1, self.context // 4)):
            about = f"texts of {size:,} bytes, lists of {count}, {new_tokens} new tokens, {named}"
            build = partial(request, base, count, new_tokens)
            yield Case(route, "bulk" if count == 128 else "large reply", about, build, _PATIENT)
            if route.streams and new_tokens > 1 and count < 128:
                stream = {"stream": True} if "stream" in route.schema["properties"] else {}
                yield Case(route, "paused stream", about, partial(_built_with, build, stream), _PAUSING)


def _accepted_multipliers(route: Route, plain: Json) -> Json:
    """Each at its largest. One that the route refuses, alone or beside the others, would make the request harmless."""
    properties, accepted = route.schema["properties"], dict[str, Any]()
    properties = properties["sampling"]["properties"] if "sampling" in plain else properties
    for name in filter(properties.__contains__, _MULTIPLIERS):
        schema = alternatives(properties[name])[0]
        tried = accepted | {name: schema["type"] == "boolean" or schema.get("maximum", _MULTIPLIERS[name])}
        if route.send(_with_options(plain, tried, 1), Manner(TIMEOUT), "trial") in SUCCESS:
            accepted = tried
    return accepted


def _with_options(request: Json, options: Json, new_tokens: int) -> Json:
    if "sampling" in request:
        return request | {"sampling": _with_options(request["sampling"], options, new_tokens)}
    return request | options | dict.fromkeys(filter(REPLY_LIMIT.fullmatch, request), new_tokens)


def _built_with(build: Callable[[], Json], more: Json) -> Json:
    return build() | more


def _enlarged(value: Any, size: int, count: int) -> Any:
    """Its texts grow to `size` bytes and its lists to `count` items, as far as a body allows."""
    if isinstance(value, dict):
        return {name: _enlarged(each, size, count) for name, each in value.items()}
    if not isinstance(value, Repeat):
        filling = "prose with an emoji" if size >= 8000 else "prose"
        return value + text_of(max(size - len(value), 0), filling) if isinstance(value, str) and " " in value else value
    if isinstance(value.item, int):  # A text, as token ids.
        return Repeat(value.item, max(size // 4, 1))
    if isinstance(value.item, dict) and any(map(_is_list_of_lists, value.item.values())):
        return Repeat(_enlarged(value.item, size, count), 1)  # One question, with many choices.
    return Repeat(_enlarged(value.item, size if size * count < FULL_BODY else 8, count), count)


def _is_list_of_lists(value: Any) -> bool:
    return isinstance(value, Repeat) and isinstance(value.item, Repeat)
