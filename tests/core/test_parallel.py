"""The parallel layers and loss in real processes, against transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from mtnlg.loader import find_model
from mtnlg.parallel.sharding import shard_of, stored_params
from support.tiny import save_hf_model

# Llama's output biases are all 1.0. LayerNorm would hide such an even shift, so GPT-2's stay random.
MODELS = {"gpt2": {}, "llama": {"attention_bias": True, "mlp_bias": True}, "mistral": {"sliding_window": 5}}
pytestmark = [pytest.mark.parametrize("kind", MODELS), pytest.mark.parametrize("tp", [1, 2, 3, 4])]
either_split = pytest.mark.parametrize("sequence_parallel", [False, True], ids=["all tokens", "sequence parallel"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """What transformers computes for each model, and what each of four ranks did."""
    folder = tmp_path_factory.mktemp("gloo")
    generator = torch.Generator().manual_seed(2)
    ids, targets = torch.randint(101, (2, 61), generator=generator), torch.arange(122) % 101
    targets[-3:] = -100
    torch.save((ids, targets), folder / "batch.pt")
    expected = {}
    for kind, fields in MODELS.items():
        model = save_hf_model(folder / "models" / kind, kind, vocab_size=101, **fields)
        for name, parameter in model.named_parameters():
            if name.endswith(("o_proj.bias", "down_proj.bias")):
                parameter.data.fill_(1.0)
        model.save_pretrained(folder / "models" / kind)
        logits = model(ids).logits.flatten(0, 1)
        losses = functional.cross_entropy(logits, targets, reduction="none")
        losses.mean().backward()
        for parameter in model.parameters():
            parameter.data = parameter.grad
        model.save_pretrained(folder / "gradients" / kind)
        gradients = find_model(folder / "gradients" / kind).weights()
        expected[kind] = {"logits": logits.detach(), "loss": losses.mean().detach(), "gradients": gradients}

    command = [sys.executable, Path(__file__).with_name("gloo_rank.py"), folder]
    ranks = [subprocess.Popen([*command, str(i)], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for i in range(4)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return expected, [torch.load(folder / f"rank-{rank}.pt") for rank in range(4)]


def test_joined_logits_match_with_no_padding_and_each_bias_added_once(runs, kind, tp):
    expected, ranks = runs
    logits = torch.cat([rank[kind, tp, False]["logits"] for rank in ranks[:tp]], dim=1)
    torch.testing.assert_close(logits, expected[kind]["logits"], atol=1e-4, rtol=0)


@either_split
def test_every_rank_gets_the_whole_loss(runs, kind, tp, sequence_parallel):
    expected, ranks = runs
    for rank in ranks[:tp]:
        torch.testing.assert_close(rank[kind, tp, sequence_parallel]["loss"], expected[kind]["loss"], atol=1e-5, rtol=0)


@either_split
def test_every_replica_of_a_parameter_gets_the_whole_gradient(runs, kind, tp, sequence_parallel):
    expected, ranks = runs
    theirs = expected[kind]["gradients"]
    for rank in range(tp):
        for spec in stored_params(theirs.config):
            shard = torch.empty(shard_of(theirs.config, spec, tp, rank).shape)
            theirs.read_shard(spec.name, tp, rank, shard)
            torch.testing.assert_close(
                ranks[rank][kind, tp, sequence_parallel]["gradients"][spec.name], shard, atol=1e-5, rtol=1e-4
            )
