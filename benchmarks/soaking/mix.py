"""Samples the requests: four fifths are good, a tenth malformed and a tenth dropped."""

from __future__ import annotations

from collections.abc import Callable
from pydoc_data.topics import topics
from random import Random
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
Protocol = Literal["http", "grpc", "triton", "triton-http"]

TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())

_PROTOCOLS: list[Protocol] = ["http", "grpc", "triton", "triton-http"]
_PREAMBLES = ["", "", "日本語🙂 café. ", TEXT[:130], TEXT[5000:5090]]  # For the prefix cache.
_SAMPLERS: list[Json] = [{"temperature": 0}, {}, {"temperature": 0.8, "top_p": 0.9}, {"top_k": 20, "min_p": 0.02}]
_EXTRAS: list[Json] = [{}, {}, {"n": 3}, {"stop": [" the", "in"]}, {"frequency_penalty": 0.5}, {"ignore_eos": True}]
_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "count": {"type": "integer"}},
    "required": ["ok", "count"],
    "additionalProperties": False,
}


class Job(NamedTuple):
    """A request, in no protocol's terms."""

    protocol: Protocol
    operation: str  # "generate", "chat" or a task.
    fields: Json
    sampling: Json
    stream: bool = False
    category: Literal["good", "malformed", "dropped"] = "good"
    raw: bytes | None = None  # Sent in place of the fields.
    drop_after: float = 0.0  # Seconds before a dropped request is dropped.

    @property
    def kind(self) -> str:
        return f"{self.protocol} {self.operation}" + " streamed" * self.stream


class Mix:
    def __init__(self, seed: int, context: int, can_chat: bool) -> None:
        self._random, self._context, self._can_chat = Random(seed), context, can_chat

    def sample(self, count: int, distinct: int | None = None) -> list[Job]:
        tenth = count // 10
        good = [self._good() for _ in range(min(distinct or count, count - 2 * tenth))]
        jobs = [good[number % len(good)] for number in range(count - 2 * tenth)]
        jobs += [make() for make in (self._malformed, self._dropped) for _ in range(tenth)]
        self._random.shuffle(jobs)
        return jobs

    def _good(self) -> Job:
        return self._task() if self._random.random() < 0.25 else self._generation()

    def _text(self, longest: int) -> str:
        start = self._random.randrange(len(TEXT) - longest)
        return TEXT[start : start + self._random.randint(4, longest)].strip()

    def _generation(self) -> Job:
        choice = self._random.choice
        protocol, stream = choice(["http", "grpc", *_PROTOCOLS]), choice([False, True])
        sampling: Json = {"max_tokens": self._random.randint(1, 40), "seed": self._random.getrandbits(31)}
        sampling |= choice(_SAMPLERS) | choice(_EXTRAS)
        text = choice(_PREAMBLES) + self._text(120)
        if protocol in ("http", "grpc") and self._can_chat and choice([False, True]):
            fields: Json = {"messages": [{"role": "user", "content": text}]}
            if "stop" not in sampling and "ignore_eos" not in sampling and self._random.random() < 0.3:
                fields["schema"] = _SCHEMA
            return Job(protocol, "chat", fields, sampling, stream)
        return Job(protocol, "generate", {"prompt": text}, sampling, stream)

    def _task(self) -> Job:
        choice, text = self._random.choice, self._text
        choices = [f"{letter} {text(12)}" for letter in "abc"]
        # A few documents are longer than the context, and are read in windows.
        document = text(6 * self._context if self._random.random() < 0.03 else 300)
        tasks: dict[str, Json] = {
            "answer": {"context": document, "question": text(40), "extractive": choice([False, True]), "max_tokens": 8},
            "choose": {
                "prompt": text(160),
                "choices": choices,
                "normalize": choice(["none", "tokens", "unconditional"]),
            },
            "reason": {"question": text(80), "samples": 3, "max_tokens": 16, "seed": self._random.getrandbits(31)}
            | choice([{}, {"choices": choices}]),
            "summarize": {"text": document, "max_tokens": 16},
        }
        name = choice(list(tasks))
        return Job(choice(_PROTOCOLS[:2]), name, tasks[name], {})

    def _malformed(self) -> Job:
        choice = self._random.choice
        job = self._generation()._replace(category="malformed")
        bad_values: list[Json] = [
            {"temperature": -1},
            {"top_p": 7},
            {"n": 100_000},
            {"max_tokens": 10 * self._context},
            {"logit_bias": {"99999999": 1}},
        ]
        bodies = [b'{"prompt": "cut sh', b"\xff\xfe\xff", b"[" * 5000, b'{"promt": "misspelt"}', b'{"prompt": 1.5}']
        makers: list[Callable[[], Job]] = [
            lambda: job._replace(sampling=job.sampling | choice(bad_values)),
            lambda: job._replace(sampling=job.sampling | choice(bad_values)),
            lambda: job._replace(operation="generate", fields={"prompt": "a b " * self._context}),
            lambda: job._replace(protocol=choice(["http", "triton-http"]), raw=choice(bodies)),
            lambda: job._replace(protocol="grpc", raw=b"\x12\xff\xff"),
            lambda: Job(choice(_PROTOCOLS[:2]), "choose", {"prompt": "None", "choices": []}, {}, category="malformed"),
        ]
        return choice(makers)()

    def _dropped(self) -> Job:
        job = self._good()
        if job.sampling:
            job = job._replace(sampling={"max_tokens": self._context // 4})
        # Some go while being sent, some in the queue, and the rest in the middle of a reply.
        return job._replace(category="dropped", drop_after=self._random.choice([0.0, 0.01, 0.1, 0.3, 1.0]))
