"""The quiet tenant, in a process of its own so that the neighbour's work cannot delay it."""

from __future__ import annotations

import json
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from mtnlg.errors import MtnlgError
from mtnlg_serve.v1 import service_pb2
from soaking.mix import Json
from soaking.neighbour.clients import SUCCESS, Manner, send_grpc, send_http
from soaking.server import Server

HEALTH, MEMORY = "/health", "memory"
INTERVAL = 0.05  # Seconds from the start of one sample to that of the next, unless it takes longer.
_PATIENCE = Manner(patience=30)
_ALONE_CALLS = 21


class Sample(NamedTuple):
    start: float  # On the monotonic clock, which processes share.
    end: float
    value: str | float  # A status, or resident MB.
    loop_seconds: float = 0  # CPU time that the server's event loop took meanwhile.


def small_calls(server: Server) -> dict[str, Callable[[], str]]:
    """A completion of two tokens; or from an encoder, the embedding of a few words."""
    if "completions" in server.info.tasks:
        path, body = "/v1/completions", {"prompt": "Once upon", "max_tokens": 2, "ignore_eos": True}
        method = "Generate"
        message = service_pb2.GenerateRequest(prompt="Once upon", sampling={"max_tokens": 2, "ignore_eos": True})
    else:
        path, body = "/v1/embeddings", {"input": "Once upon"}
        method, message = "Embed", service_pb2.EmbedRequest(texts=["Once upon"])
    method = f"/mtnlg.v1.LanguageModel/{method}"
    return {
        "small HTTP": _post(server, path, body),
        "small gRPC": partial(send_grpc, server.grpc_address, method, message.SerializeToString(), _PATIENCE, "probe"),
    }


def seconds_alone(call: Callable[[], str]) -> float:
    return median(_seconds(call) for _ in range(_ALONE_CALLS))


def full_step_seconds(server: Server, step_tokens: int) -> float:
    """The costliest prefill step: a whole token budget at the end of the context, with the rest in the prefix cache."""
    context, times = server.info.context, []
    for number in range(5):
        if "completions" in server.info.tasks:
            prompt = [number + 1] * (context - 1)
            if cached := prompt[:-step_tokens]:
                _seconds(_post(server, "/v1/completions", {"prompt": cached, "max_tokens": 1}))
            call = _post(server, "/v1/completions", {"prompt": prompt, "max_tokens": 1})
        else:
            texts = ["a " * (context - 2)] * max(step_tokens // context, 1)
            call = _post(server, "/v1/embeddings", {"input": texts})
        times.append(_seconds(call))
    return median(times)


@contextmanager
def probing(server: Server) -> Iterator[dict[str, list[Sample]]]:
    """The samples are there when the block ends."""
    health = partial(send_http, server.http_address, "GET", HEALTH, b"", _PATIENCE, "probe")
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    calls = {HEALTH: health, **small_calls(server)}
    process = spawning.Process(target=_watch, args=(calls, server.front_end.pid, theirs), daemon=True)
    process.start()
    theirs.close()
    ours.recv()
    samples: dict[str, list[Sample]] = {}
    try:
        yield samples
        ours.send("stop")
        samples |= ours.recv()
    finally:
        process.kill()
        process.join()


def _watch(calls: dict[str, Callable[[], str | float]], pid: int, parent: Connection) -> None:
    front_end, stopping = psutil.Process(pid), threading.Event()
    calls[MEMORY] = lambda: front_end.memory_info().rss / 1e6
    samples: dict[str, list[Sample]] = {name: [] for name in calls}

    def loop_seconds() -> float:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9  # Of the main thread alone.

    def repeat(name: str) -> None:
        with suppress(psutil.Error, OSError):  # The server has died, which the verdict reports.
            while not stopping.is_set():
                used, start = loop_seconds(), time.monotonic()
                value = calls[name]()
                samples[name].append(Sample(start, time.monotonic(), value, loop_seconds() - used))
                stopping.wait(start + INTERVAL - time.monotonic())

    threads = [threading.Thread(target=repeat, args=(name,), daemon=True) for name in calls]
    for thread in threads:
        thread.start()
    parent.send("started")
    parent.recv()
    stopping.set()
    for thread in threads:
        thread.join()
    parent.send(samples)


def _post(server: Server, path: str, body: Json) -> Callable[[], str]:
    return partial(send_http, server.http_address, "POST", path, json.dumps(body).encode(), _PATIENCE, "probe")


def _seconds(call: Callable[[], str]) -> float:
    start = time.perf_counter()
    if (status := call()) not in SUCCESS:
        raise MtnlgError(f"With no neighbour, a call of the probe ended as {status}.")
    return time.perf_counter() - start
