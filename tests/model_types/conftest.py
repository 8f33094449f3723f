"""The table's saved models, and one launch that serves them all on two ranks."""

import functools
import json
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from support import served_logits
from support.model_types import EMBEDDERS, ENCODERS, save_decoder, save_embedder, save_encoder
from support.tiny import ROOT


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a row's folder, and its model in transformers."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name in ENCODERS:
            model = save_encoder(folder, name, "ForTokenClassification", num_labels=7)
        elif name in EMBEDDERS:
            model = save_embedder(folder, EMBEDDERS[name], pooling_mode=["mean", "lasttoken"])
        else:
            model = save_decoder(folder, name)
        return folder, model.requires_grad_(False)

    return save


@pytest.fixture(scope="module")
def on_two_ranks(request, saved, tmp_path_factory):
    """Gives what each rank gave for a case. All the selected ones of a module share one launch."""
    work, folders = tmp_path_factory.mktemp("ranks"), {}
    for item in request.session.items:
        if item.path == request.path and "on_two_ranks" in item.fixturenames:
            name, backend = item.callspec.params["name"], item.callspec.params["backend"]
            with suppress(pytest.skip.Exception):
                folders[name, backend] = served_logits.servable(saved(name)[0], backend, 2, work)
    (work / "cases.json").write_text(json.dumps([(str(folder), backend) for (_, backend), folder in folders.items()]))
    command = [sys.executable, "-m", served_logits.__name__]
    ranks = [subprocess.Popen([*command, str(rank), work], cwd=ROOT / "tests") for rank in range(2)]
    try:
        assert [rank.wait(500) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    results = zip(*(torch.load(work / f"rank-{rank}.pt", weights_only=True) for rank in range(2)), strict=True)
    by_case = dict(zip(folders, results, strict=True))

    def of(name, backend):
        ranks = by_case.get((name, backend)) or pytest.skip("needs 2 GPUs or Triton's interpreter")
        if errors := [rank for rank in ranks if isinstance(rank, str)]:
            pytest.fail(errors[0], pytrace=False)
        return ranks

    return of
