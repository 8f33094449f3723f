"""NCCL connects lazily, through the store. gloo stands in for it here."""

import os

import pytest
import torch
import torch.distributed as dist

from mtnlg_serve.backends import groups, pipeline_p2p
from mtnlg_serve.backends.base import RankInfo


def test_ranks_wait_in_the_store_for_one_that_loads_for_hours(tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: given.update(options))
    monkeypatch.setattr(groups, "DistributedGroup", object)
    groups.join_all_ranks(RankInfo(size=2, rendezvous=str(tmp_path / "store")))
    assert given["store"].timeout == given["timeout"]


@pytest.mark.parametrize(
    ("stage", "expected"), [(0, [("send", 3)]), (1, [("recv", 1), ("send", 5)]), (2, [("recv", 3)])]
)
def test_stages_connect_on_their_device_group_before_any_request(monkeypatch, stage, expected):
    calls = []
    monkeypatch.setattr(pipeline_p2p, "join_stages", lambda rank_info, device: "nccl")
    for name in ("send", "recv"):
        monkeypatch.setattr(dist, name, lambda tensor, rank, group, name=name: calls.append((name, rank, group)))
    pipeline_p2p.Pipe(RankInfo(rank=1, size=2, stage=stage, stages=3), torch.device("cpu"), 8)
    assert calls == [(*call, "nccl") for call in expected]
