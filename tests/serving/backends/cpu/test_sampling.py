import math
import random

import numpy as np
import pytest
import torch

from mtnlg_serve.backends.base import MassQuery, SampleQuery
from mtnlg_serve.backends.cpu.library import library_path, usable_variants
from mtnlg_serve.backends.cpu.logits import CpuLogits
from mtnlg_serve.backends.cpu.memory import Arena
from mtnlg_serve.backends.cpu.native import Kernels

FIRST_ID = 70_001


@pytest.fixture(params=[(variant, width) for variant in usable_variants() for width in (1, 67, 5003)], ids=str)
def logits(request):
    variant, width = request.param
    rows, values = Arena().rows(4, width)
    values.normal_(-50, 3, generator=torch.Generator().manual_seed(width))  # The padding's zeros would beat these.
    values[1] = values[1].round()
    values[2, 1::3] = -math.inf
    values[3] = -math.inf
    logits = CpuLogits(Kernels(library_path(variant), threads=2), rows, values, FIRST_ID)
    logits.count = 4
    return logits


def mix(x):
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def specified_scores(row, query):
    scores = row
    if query.temperature:
        ids = np.arange(FIRST_ID, FIRST_ID + len(row), dtype=np.uint32)
        bits = mix(mix(ids ^ np.uint32(query.key & 0xFFFFFFFF)) + np.uint32(query.key >> 32))
        scores = row / query.temperature - np.log(-np.log1p(-np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)))
    return np.where(row > query.floor, scores, -np.inf)


def test_best_follows_its_specification(logits):
    rng = random.Random(0)
    queries = [
        SampleQuery(rng.randrange(4), rng.choice([0, 0.3, 1, 20]), rng.getrandbits(64), floor)
        for floor in [-math.inf, -47.0, 0.0] * 100
    ]
    for query, best in zip(queries, logits.best(queries), strict=True):
        row = logits.values[query.row].double().numpy()
        scores = specified_scores(row, query)
        assert best.score == pytest.approx(scores.max(), abs=1e-4)
        if scores.max() == -np.inf:
            assert best.token == -1
        else:
            assert (best.token, best.logit) == (FIRST_ID + scores.argmax(), row[scores.argmax()])


def test_mass_follows_its_specification(logits):
    queries = [
        MassQuery(row, temperature, at) for row in range(3) for temperature in (0.1, 2) for at in (-math.inf, -47, 0)
    ]
    for query, mass in zip(queries, logits.mass(queries), strict=True):
        row = logits.values[query.row].double()
        weights, above = ((row - row.max()) / query.temperature).exp(), row > query.threshold
        expected = (row.max(), weights.sum(), weights[above].sum(), above.sum())
        assert mass == pytest.approx([value.item() for value in expected], rel=1e-5)
    assert logits.mass([MassQuery(3, 1, 0)]) == [(-math.inf, 0, 0, 0)]


def test_a_top_logit_of_zero_is_found_when_the_caller_flushes_denormals(logits):
    logits.values[0, -1] = 0
    torch.set_flush_denormal(True)
    try:
        (best,) = logits.best([SampleQuery(0, 0, 0, -math.inf)])
    finally:
        torch.set_flush_denormal(False)
    assert best.token == FIRST_ID + logits.values.shape[1] - 1


def test_a_row_that_the_step_did_not_give_is_refused(logits):
    with pytest.raises(IndexError, match="4 rows"):
        logits.best([SampleQuery(4, 0, 0, -math.inf)])
