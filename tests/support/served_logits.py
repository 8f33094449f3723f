"""Serves one request with the real engine, and keeps the back end's logits. As a program, it is one rank of two."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch

from mtnlg_serve.backends.base import RankInfo
from mtnlg_serve.executor.build_engine import load_engine
from mtnlg_serve.executor.deployment import plan_deployment
from mtnlg_serve.settings import Settings
from support.fake_backend import make_request, run

# Two chunks of prefill. The decodes then pass the end of a KV block, and longrope's original context.
PROMPT, STEP_TOKENS, NEW_TOKENS = [0, 150, 151, 300, *(index * 37 % 301 for index in range(1, 28))], 20, 4


def serve(folder, backend, rank_info):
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
    (reply,) = run(engine, [make_request(PROMPT, max_tokens=NEW_TOKENS, temperature=1.0, seed=3)]).values()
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
