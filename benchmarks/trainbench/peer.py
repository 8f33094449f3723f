"""transformers' GPT-2 in a plain loop. It prints a line of JSON for each step, until it is stopped."""

from __future__ import annotations

import itertools
import json
import sys
import time

import torch
import transformers


def train(
    layers: int, hidden: int, heads: int, context: int, micro_batch: int, micro_batches: int, bf16: bool, compiled: bool
) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=hidden, n_head=heads, n_positions=context, use_cache=False, **no_dropout
    )
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            return model(ids, labels=ids).loss / micro_batches

    forward = torch.compile(loss_of) if compiled else loss_of
    tokens = 0
    for step in itertools.count(1):
        began, count = time.perf_counter(), micro_batches if step > 1 else 2  # The first step only warms up.
        for ids in torch.randint(config.vocab_size, (count, micro_batch, context), device=device):
            forward(ids).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += count * micro_batch * context
        line = {"step": step, "tokens": tokens, "grad_norm": norm.item()}
        line["tokens_per_s"] = count * micro_batch * context / (time.perf_counter() - began)
        if device == "cuda":
            line["peak_memory"] = torch.cuda.max_memory_allocated()
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    train(**json.loads(sys.argv[1]))
