"""A model behind a running `mtnlg-serve`."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests as http

from mtnlg.errors import MtnlgError
from mtnlg.text.chat_template import ChatTemplate
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.tables import Row
from mtnlg_serve.errors import BadRequest

_CALLS_AT_ONCE = 8
_TIMEOUTS = (10, 3600)  # Seconds to connect, and for a reply.
_BUSY_SECONDS = 300  # How long to wait for a server that is loading or full.
_PROBE = "A server's name says little, so its scores for this sentence stand for its weights."
_PROBE_SCORES = 8
_CHAT_PROBE = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
_ROUNDING = 0.1  # Of a log-probability in half precision, between two batches.


class RemoteEngine:
    def __init__(self, url: str, api_key: str | None = None, tokenizer: str | None = None, **settings: Any) -> None:
        if settings:
            raise MtnlgError(f"A running server has chosen its own {', '.join(settings)}. Set that on mtnlg-serve.")
        self._url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        key = api_key or os.environ.get("MTNLG_API_KEY")
        self._tokenizer = tokenizer
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            card = self._call("models")["data"][0]
            self.context, self.description = int(card["max_model_len"]), f"served as {card['id']}"
            self.is_encoder = "completions" not in card["tasks"]
            self.labels: Sequence[str] = card.get("labels") or ()
        except (LookupError, TypeError, ValueError):
            raise self._wrong_server() from None
        tokens = self._call("tokenize", {"texts": [_PROBE]})["token_ids"][0]
        scores = [round(score, 2) for score in self._probe(tokens)]
        self.identity = [card["id"], self.context, tokens[: self.context], scores]

    def _probe(self, tokens: list[int]) -> list[float]:
        """Several numbers, since two checkpoints of a run may well agree on one."""
        if self.is_encoder:
            return list(self._call("embeddings", {"input": _PROBE, "truncate": True})["data"][0]["embedding"])
        tokens = tokens[: self.context]
        beginnings = [tokens[1:end] for end in range(len(tokens), 1, -max(1, len(tokens) // _PROBE_SCORES))]
        probe = self._call("likelihoods", {"questions": [{"context": tokens[:1], "choices": beginnings}]})
        return list(probe["logprobs"][0])

    def run_task(self, task: str, requests: Sequence[Row]) -> list[Row]:
        pool = ThreadPoolExecutor(_CALLS_AT_ONCE)
        try:
            return list(pool.map(lambda request: self._call(task, request), requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def generate(self, prompts: list[list[int]], **sampling: Any) -> list[str]:
        replies = self.run_task("completions", [{"prompt": prompt, **sampling} for prompt in prompts])
        return [reply["choices"][0]["text"] for reply in replies]

    def chat_tokenizer(self) -> Tokenizer:
        """No route gives a server's tokenizer, so the user names it, and it is checked against the server."""
        if not self._tokenizer:
            raise MtnlgError(
                "chats are tokenized here, as in training. Name the served model's folder or hub name with --tokenizer."
            )
        tokenizer = Tokenizer.load(self._tokenizer)
        (served,) = self._call("tokenize", {"texts": [_PROBE], "add_special": False})["token_ids"]
        if served != tokenizer.encode(_PROBE) or not self._has_template_of(tokenizer):
            raise MtnlgError(
                f"{self._tokenizer} has another vocabulary or chat template than the model at {self._url}. "
                "Give --tokenizer the model that is served."
            )
        return tokenizer

    def _has_template_of(self, tokenizer: Tokenizer) -> bool:
        """Equal prompts have equal lengths, and give the next token the same probability."""
        greedy = {"max_tokens": 1, "temperature": 0, "ignore_eos": True}
        try:
            chat = self._call("chat/completions", {"messages": _CHAT_PROBE, "logprobs": True, **greedy})
        except BadRequest:
            return not tokenizer.chat_template
        if not tokenizer.chat_template:
            return False
        prompt = tokenizer.encode(ChatTemplate(tokenizer.serialize()[1]).render(_CHAT_PROBE))
        if chat["usage"]["prompt_tokens"] != len(prompt):
            return False
        (ours,) = self._call("completions", {"prompt": prompt, "logprobs": 0, **greedy})["choices"]
        theirs = chat["choices"][0]["logprobs"]["content"][0]["logprob"]
        return bool(abs(ours["logprobs"]["token_logprobs"][0] - theirs) < _ROUNDING)

    def close(self) -> None:
        """No connection outlasts its call."""

    def _call(self, route: str, body: Row | None = None) -> Row:
        deadline = time.monotonic() + _BUSY_SECONDS
        while (response := self._send(route, body)).status_code in (429, 503) and time.monotonic() < deadline:
            time.sleep(1)
        if response.status_code == 401:
            raise MtnlgError(f"{self._url} wants its API key. Give it with --api-key, or in MTNLG_API_KEY.")
        try:
            if response.status_code == 200:
                return response.json()
            error = response.json()["error"]
            message = f"{self._url}: {error['message']}"
        except (LookupError, TypeError, ValueError):
            raise self._wrong_server() from None
        if response.status_code == 400:
            raise BadRequest(message, error.get("param"))
        raise self._wrong_server() if response.status_code == 404 else MtnlgError(message)

    def _send(self, route: str, body: Row | None) -> http.Response:
        method, url = "GET" if body is None else "POST", f"{self._url}/v1/{route}"
        try:
            return http.request(method, url, json=body, headers=self._headers, timeout=_TIMEOUTS, allow_redirects=False)
        except http.exceptions.SSLError:
            raise MtnlgError(
                f"{self._url} has no certificate that is trusted. Name its CA in REQUESTS_CA_BUNDLE."
            ) from None
        except (http.RequestException, ValueError) as error:
            raise MtnlgError(
                f"No reply from {self._url} ({type(error).__name__}). Check the address, and that mtnlg-serve is "
                "running. The same command then carries on."
            ) from None

    def _wrong_server(self) -> MtnlgError:
        return MtnlgError(
            f"{self._url} does not answer like this version of mtnlg-serve. Give that server's HTTP address, "
            "such as http://127.0.0.1:8000."
        )
