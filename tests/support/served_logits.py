"""Serves one request with the real engine, and keeps the back end's logits. As a program, it is one rank of two."""

import json
import os
import sys
import traceback
from base64 import b64decode
from pathlib import Path

import pytest
import torch

from mtnlg.loader import find_model
from mtnlg_serve.backends.base import RankInfo
from mtnlg_serve.engine.messages import EncoderInputs
from mtnlg_serve.executor.build_engine import load_engine
from mtnlg_serve.executor.deployment import plan_deployment
from mtnlg_serve.settings import Settings
from support.fake_backend import make_request, run

# Two chunks of prefill. The decodes then pass the end of a KV block, and longrope's original context.
PROMPT, STEP_TOKENS, NEW_TOKENS = [0, 150, 151, 300, *(index * 37 % 301 for index in range(1, 28))], 20, 4
# For models that only read. No token is a pad token, and one text is beyond longrope's original context.
TEXTS = [[(length + 41 * index) % 299 + 2 for index in range(length)] for length in (7, 35, 4, 4)]


def servable(folder, backend, tp, work):
    if backend == "cuda" and not os.environ.get("TRITON_INTERPRET") and torch.cuda.device_count() < tp:
        pytest.skip(f"needs {tp} GPUs or Triton's interpreter")
    if backend != "onnxruntime":
        return folder
    from mtnlg_convert.conversion import convert  # The ranks' processes do without it.

    convert(folder, work / folder.name, to="tensorrt", tp=tp)
    return work / folder.name


def serve(folder, backend, rank_info):
    threads = torch.get_num_threads()
    try:
        return (_generate if find_model(folder).config.generates else _read)(folder, backend, rank_info)
    finally:
        torch.set_num_threads(threads)


def _read(folder, backend, rank_info):
    """An encoder's logits for each token of `TEXTS`, or a decoder's embeddings, which it reads in chunks."""
    is_encoder, lengths = find_model(folder).config.is_encoder, list(map(len, TEXTS))
    sizes = {"tp": rank_info.size, "threads": rank_info.size, "step_tokens": 80 if is_encoder else STEP_TOKENS}
    deployment = plan_deployment(folder, Settings(backend=backend, dtype="fp32", **sizes))
    engine, _ = load_engine(deployment, rank_info, RankInfo())
    texts = EncoderInputs(head="tag" if is_encoder else "pool", lengths=lengths, boundaries=[x // 2 for x in lengths])
    engine.add(make_request([token for text in TEXTS for token in text]).model_copy(update={"texts": texts}))
    while not engine.idle:
        engine.step()
    (output,) = engine.take_outputs()
    return torch.frombuffer(bytearray(b64decode(output.values)), dtype=torch.float32).clone()


def _generate(folder, backend, rank_info):
    """The new tokens, and this rank's logits for each."""
    sizes = {"tp": rank_info.size, "threads": rank_info.size, "cache_tokens": 128, "step_tokens": STEP_TOKENS}
    settings = Settings(backend=backend, dtype="fp32", speculate=False, overlap=False, **sizes)
    engine, _ = load_engine(plan_deployment(folder, settings), rank_info, RankInfo())
    forward, rows = engine.backend.forward, []

    def recording(batch):
        logits = forward(batch)
        rows.append(logits.values.cpu().clone())
        return logits

    engine.backend.forward = recording
    scaling = find_model(folder).config.rope_scaling
    # Triton's interpreter is slow, so it decodes only once unless the length matters.
    count = 2 if backend == "cuda" and not (scaling and scaling.kind == "longrope") else NEW_TOKENS
    (reply,) = run(engine, [make_request(PROMPT, max_tokens=count, temperature=1.0, seed=3)]).values()
    assert len(reply["tokens"]) == count
    return reply["tokens"], torch.cat(rows)


def main(rank, work):
    """Serves each of the cases, so that they share the time that starting takes."""
    results = []
    for number, (folder, backend) in enumerate(json.loads((work / "cases.json").read_text())):
        memory = os.open(work / f"memory-{number}", os.O_RDWR | os.O_CREAT)
        try:
            results.append(serve(folder, backend, RankInfo(rank, 2, memory, str(work / "store"), local_rank=rank)))
        except Exception:
            results.append(traceback.format_exc())
    torch.save(results, work / f"rank-{rank}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
