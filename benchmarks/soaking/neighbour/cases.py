"""The neighbour's requests: each field at, under and over its limits."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from random import Random
from typing import Any, NamedTuple

from soaking.mix import TEXT, Json
from soaking.neighbour.clients import Manner
from soaking.neighbour.limits import BODY, COUNTS, FULL_BODY, FULL_TEXT, NESTING
from soaking.neighbour.routes import Route
from soaking.neighbour.schemas import Repeat, alternatives, fields, items_of, sample

Value = tuple[str, Callable[[], Any]]  # What it is, and how to build it when its turn comes.

_FILLINGS = {"prose": TEXT[:100_000], "one word": "a", "emoji": "🙂", "spaces": " ", "brackets": "["}
# One wide character makes Python store the whole text four times as large. A special token's text must be escaped.
_FILLINGS |= {"prose with an emoji": _FILLINGS["prose"], "special tokens": "<|endoftext|>[SEP]"}
_EMPTY: dict[str, Any] = {"string": "", "object": {}, "array": Repeat(0, 0)}
_MOST_KEYS = 200_000


class Case(NamedTuple):
    route: Route
    subject: str  # The field, or the kind of product.
    about: str
    request: Callable[[], Json]
    manner: Manner = Manner()

    def __str__(self) -> str:
        return f"{self.route.name} {self.subject}: {self.about}"


def in_order(cases: list[Case], seed: int) -> tuple[list[Case], list[Case]]:
    """One case for each subject on each route, and the rest. Both are shuffled."""
    shuffled, groups = Random(seed).sample(cases, len(cases)), defaultdict(list)
    for case in shuffled:
        groups[case.route.name, case.subject].append(case)
    firsts, rest = [group[0] for group in groups.values()], [case for group in groups.values() for case in group[1:]]
    return Random(seed).sample(firsts, len(firsts)), Random(seed).sample(rest, len(rest))


def text_of(size: int, filling: str = "prose") -> str:
    """Of about `size` bytes in JSON."""
    unit = _FILLINGS[filling].replace('"', "'").replace("\\", "/")
    unit = unit.encode("ascii", "ignore").decode() if filling.startswith("prose") else unit
    length = size // len(unit[0].encode())
    text = (unit * (length // len(unit) + 1))[:length]
    return text[:-4] + "🙂" if filling.endswith("an emoji") else text


def _around(*limits: Any) -> list[int]:
    return sorted({int(limit) + step for limit in limits if limit is not None for step in (-1, 0, 1)})


def numbered_keys(count: int, value: Any) -> Json:
    return dict.fromkeys(map(str, range(count)), value)


def _nested(depth: int) -> Json:
    return {"type": "array", "items": _nested(depth - 1)} if depth > 1 else {"type": "null"}


def _json_schemas() -> Iterator[Value]:
    for count in (100, 5000, _MOST_KEYS):
        yield (
            f"{count:,} properties",
            lambda n=count: {"type": "object", "properties": numbered_keys(n, {"type": "string"})},
        )
        yield f"an enum of {count:,}", lambda n=count: {"enum": list(map(str, range(n)))}
        yield f"{count:,} items at least", lambda n=count: {"type": "array", "minItems": n}
    for depth in (NESTING - 8, *_around(NESTING - 1, NESTING - 4)):
        yield f"{depth} levels", partial(_nested, depth)


@dataclass
class Cases:
    context: int
    vocabulary: int

    def of(self, route: Route) -> Iterator[Case]:
        yield Case(route, "plain", "as found", partial(dict, route.plain))
        for field in fields(route.schema, route.plain):
            for about, build in self._values(field.schema, field.path.rpartition(".")[2].rstrip("[]")):
                yield Case(route, field.path, about, lambda put=field.put, build=build: put(build()))

    def _values(self, schema: Json, name: str) -> Iterator[Value]:
        def constants(*values: Any) -> Iterator[Value]:
            return ((repr(value), lambda value=value: value) for value in values)

        if "enum" in schema or "const" in schema:
            yield from constants(*schema.get("enum") or [schema["const"]])
            yield "a full body", partial(text_of, FULL_BODY)
        elif schema["type"] == "boolean":
            yield from constants(True)
        elif schema["type"] in ("integer", "number"):
            stated = [schema.get(key) for key in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")]
            unstated = [] if "maximum" in schema else [self.context, self.vocabulary, 2**31, 2**63]
            yield from constants(0, *_around(*stated, *unstated))
        elif schema["type"] == "string":
            yield from self._texts(schema, name)
        elif schema["type"] == "array":
            yield from self._lists(schema, name)
        else:
            yield from self._objects(schema, name)

    def _texts(self, schema: Json, name: str) -> Iterator[Value]:
        for size in (0, *_around(schema.get("maxLength"))):
            yield f"{size:,} characters", partial(text_of, size, "one word")
        for size in (BODY + 1, *(count for count in COUNTS if count > self.context)):
            yield f"{size:,} bytes of prose", partial(text_of, size)
        for size, filling in product((self.context, 4 * self.context, 250_000, FULL_TEXT, FULL_BODY), _FILLINGS):
            yield f"{size:,} bytes of {filling}", partial(text_of, size, filling)
        if sample({"type": "string"}, name) == "{}" or name.endswith(("_parameters", "_json", "_kwargs")):
            for about, build in _json_schemas():
                yield f"JSON with {about}", lambda build=build: json.dumps(build())

    def _lists(self, schema: Json, name: str) -> Iterator[Value]:
        limits = [schema["maxItems"]] if "maxItems" in schema else [128, self.context, *COUNTS]
        # The rest of the request counts towards these too, and an item may count several times.
        under = (
            [] if "maxItems" in schema else [(x - 32) // parts for x in COUNTS if x > self.context for parts in (1, 4)]
        )
        for option in alternatives(items_of(schema)):
            items = {f"{option['type']}s": sample(option, name)}
            items |= {f"empty {option['type']}s": _EMPTY[option["type"]]} if option["type"] in _EMPTY else {}
            for count, (about, item) in product([0, *_around(*limits), *under, 65_536, None], items.items()):
                if count is None or count >= 0:
                    amount = "a full body of" if count is None else f"{count:,}"
                    yield f"{amount} {about}", partial(Repeat, item, count)

    def _objects(self, schema: Json, name: str) -> Iterator[Value]:
        yield "empty", dict
        if "properties" in schema:
            yield "its required fields", partial(sample, schema, name)
            return
        values = schema.get("additionalProperties")
        for count in (*_around(self.vocabulary, schema.get("maxProperties")), _MOST_KEYS):
            yield (
                f"{count:,} keys",
                partial(numbered_keys, count, sample(values) if isinstance(values, dict) and values else 1),
            )
        if not (isinstance(values, dict) and values):
            yield from _json_schemas()
            yield "a full body of empty objects", lambda: {"anyOf": Repeat({}, None)}
