"""Estimates of the memory that a call's prompts and reply take in the front end, and the limits on it."""

from __future__ import annotations

from collections.abc import Sequence

from mtnlg_serve.engine.messages import Request
from mtnlg_serve.errors import BadRequest, TooLarge
from mtnlg_serve.frontend.output_processor import OutputChunk

MAX_PROMPT_TOKENS = 2_200_000
MAX_REPLY_BYTES = 128_000_000

# Bytes for each, from the engine's message to the reply's JSON.
_PROMPT_TOKEN = 48
_TOKEN = 80
_PROMPT_LOGPROB = 320
_LOGPROB = 640  # A chat's also has its token's bytes.
VALUE = 8  # For each character of an encoder's base64.


def check_prompts(tokens: int) -> None:
    if tokens > MAX_PROMPT_TOKENS:
        raise TooLarge(f"The prompts have more than {MAX_PROMPT_TOKENS:,} tokens in all. Split the call.")


def echoed_size(request: Request, echo: bool) -> int:
    """What the choices repeat of the prompt: its logprobs, or with `echo` its text."""
    if request.score_from is None:
        return _TOKEN * len(request.prompt) * request.choices * echo
    scored = (len(request.prompt) - request.score_from) * request.choices + sum(map(len, request.endings))
    return _PROMPT_LOGPROB * (1 + request.sampling.top_logprobs) * scored


def size_before_generating(requests: Sequence[Request], echo: bool) -> int:
    if (echoed := sum(echoed_size(request, echo) for request in requests)) > MAX_REPLY_BYTES:
        raise BadRequest(
            f"The reply would repeat more of the prompts than {MAX_REPLY_BYTES // _PROMPT_LOGPROB:,} logprobs or "
            f"{MAX_REPLY_BYTES // _TOKEN:,} tokens. Ask for fewer choices or logprobs, or split the call."
        )
    return echoed + _PROMPT_TOKEN * sum(len(request.prompt) for request in requests)


def generated_size(chunk: OutputChunk) -> int:
    logprobs = len(chunk.logprobs) * (1 + chunk.request.sampling.top_logprobs)
    return _TOKEN * len(chunk.tokens) + _LOGPROB * logprobs


def check_generated(size: int) -> None:
    """It is checked as the reply grows, since most replies end long before their `max_tokens`."""
    if size > MAX_REPLY_BYTES:
        raise BadRequest(
            f"The unsent reply has grown beyond {MAX_REPLY_BYTES // _LOGPROB:,} logprobs or "
            f"{MAX_REPLY_BYTES // _TOKEN:,} tokens. Stream it and read it as it comes, or ask for less."
        )
