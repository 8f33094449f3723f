"""`mtnlg-serve --self-check`. The ranks check their stages while they load; this tests the whole engine."""

from __future__ import annotations

import math
from base64 import b64decode
from collections.abc import Sequence
from contextlib import closing
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np

from mtnlg.config import ModelConfig, Pooling
from mtnlg.errors import MtnlgError
from mtnlg_serve.engine.messages import EncoderInputs, EngineOutput, Request, SamplingParams
from mtnlg_serve.executor.deployment import Deployment
from mtnlg_serve.executor.engine_client import EngineClient, MultiprocClient
from mtnlg_serve.executor.multi_host.connection import Peer

_PROMPT_TOKENS, _NEW_TOKENS, _STREAMS = 16, 32, 16
_SLACK = 2  # Stages' errors add up, and a logprob has those of two logits: its token's and the likeliest one's.
_BATCHES = 8  # Timed requests to an encoder.
_request_ids = count()


def run_self_check(deployment: Deployment, peers: Sequence[Peer] = ()) -> None:
    with closing(MultiprocClient(deployment, peers)) as client:
        check_engine(client, deployment.source.config)


def check_engine(client: EngineClient, config: ModelConfig, streams: int = _STREAMS) -> None:
    """Print the errors and the speed. Raises if the back end is wrong."""
    ready, report = client.ready, client.ready.check
    assert report, "the deployment did not ask for a check"
    if ready.warning:
        _show("Warning", ready.warning)
    _show("Back end", ready.description)
    _show("Reference", f"torch, fp32{', with the weights rounded alike' * report['rounded']}")
    _show("Layers", f"error {report['error']:.1e}, limit {report['tolerance']:g}")
    if not config.generates:
        label, error = "Embeddings", _embedding_error(client, report, config.pooling or Pooling())
    else:
        label, error = "Logprobs", _logprob_error(client, report)
    _show(label, f"error {error:.1e}, limit {(limit := _SLACK * report['tolerance']):g}")
    if not error <= limit:
        raise MtnlgError(
            "The self-check fails: each stage agrees with the reference, but the whole engine does not. "
            "Try --pp 1, or another --backend."
        )
    unit, measure = ("stream", _tokens_per_second) if config.generates else ("text", _encoder_tokens_per_second)
    for at_once in (1, streams):
        speed = measure(client, report["texts"][0], at_once)
        _show(f"{at_once} {unit}{'s' * (at_once > 1)}", f"{speed:,.1f} tokens/s")
    print("The self-check passed.")


def _show(label: str, text: str) -> None:
    print(f"{label:<12}{text}", flush=True)


def _logprob_error(client: EngineClient, report: dict[str, Any]) -> float:
    """As a fraction of the logits' spread, like the layers' error."""
    sampling, squares = SamplingParams(max_tokens=0, prompt_logprobs=True), []
    for text, expected in zip(report["texts"], report["logprobs"], strict=True):
        first = len(text) - len(expected)
        request = Request(id=next(_request_ids), prompt=text, sampling=sampling, max_tokens=0, seed=0, score_from=first)
        found = [logprob for output in _complete(client, [request]) for logprob, _ in output.prompt_logprobs]
        squares += [(ours - theirs) ** 2 for ours, theirs in zip(found, expected, strict=True)]
    return math.sqrt(sum(squares) / max(1, len(squares))) / max(float(report["spread"]), 1e-15)


def _tokens_per_second(client: EngineClient, text: list[int], streams: int) -> float:
    """Sampled tokens over the time for whole requests, after a short run that warms the engine up."""
    length = max(1, min(_PROMPT_TOKENS, client.ready.context // 2))
    most = min(_NEW_TOKENS, client.ready.context - length)
    for new_tokens in (min(2, most), most):
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        requests = [
            Request(id=number, prompt=text[:length], sampling=sampling, max_tokens=new_tokens, seed=number)
            for number in (next(_request_ids) for _ in range(streams))
        ]
        started = perf_counter()
        tokens = sum(len(output.tokens) for output in _complete(client, requests))
    return tokens / (perf_counter() - started)


def _embedding_error(client: EngineClient, report: dict[str, Any], pooling: Pooling) -> float:
    """The worst text's distance from the reference, relative to the reference's norm."""
    errors, embeddings = [], _embed(client, report["texts"], report["boundaries"])
    for text, found, pooled in zip(report["texts"], embeddings, report["pooled"], strict=True):
        pooled = pooled | {"mean_sqrt_len": np.multiply(pooled["mean"], math.sqrt(len(text)))}
        expected = np.concatenate([pooled[mode] for mode in pooling.modes])
        errors.append(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-15))
    return float(np.max(errors))


def _encoder_tokens_per_second(client: EngineClient, text: list[int], texts: int) -> float:
    """Over requests that follow one another, after one that warms the engine up."""
    for requests in (1, _BATCHES):
        started = perf_counter()
        for _ in range(requests):
            _embed(client, [text] * texts, [len(text)] * texts)
    return _BATCHES * texts * len(text) / (perf_counter() - started)


def _embed(client: EngineClient, texts: list[list[int]], boundaries: list[int]) -> np.ndarray:
    request = Request(
        id=next(_request_ids),
        prompt=[token for text in texts for token in text],
        sampling=SamplingParams(),
        max_tokens=0,
        seed=0,
        texts=EncoderInputs(head="pool", lengths=[*map(len, texts)], boundaries=boundaries, dense=False),
    )
    (output,) = _complete(client, [request])
    return np.frombuffer(b64decode(output.values), np.float32).reshape(len(texts), -1)


def _complete(client: EngineClient, requests: list[Request]) -> list[EngineOutput]:
    client.add(requests)
    outputs: list[EngineOutput] = []
    while sum(output.finish_reason is not None for output in outputs) < len(requests):
        outputs += client.next_outputs()
    if any(output.finish_reason == "error" for output in outputs):
        raise MtnlgError("The self-check fails: the model gave logits that are not finite. Try a wider --dtype.")
    return outputs
