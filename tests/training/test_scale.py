"""The 530B recipe at its real size, with no weights and on a sparse file of 270 billion tokens."""

import math
import struct
import sys
import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import pytest

from mtnlg.checkpoint.writer import owned_pieces
from mtnlg.layout import chunks_of
from mtnlg.regions import shape_of
from mtnlg.sharding import stored_entries
from mtnlg_data.blend import Blend
from mtnlg_train.job import outline, refusals
from mtnlg_train.recipe_file import find_recipe, read_recipe


@pytest.mark.parametrize(("ranks", "interleave"), [(280, 1), (4480, 1), (4480, 3)])
def test_the_ranks_slices_cover_each_parameter_once(ranks, interleave):
    recipe, config = outline(
        read_recipe(find_recipe("mt-nlg-530b"), [f"dp={ranks // 280}", f"interleave={interleave}"])
    )
    layout = recipe.layout
    assert (layout.ranks, refusals(recipe, config)) == (ranks, [])
    boxes, held = defaultdict(list), Counter()
    for pp_rank in range(layout.pp):
        for tp_rank in range(layout.tp):
            stages = chunks_of(config, layout.pp, interleave, pp_rank)
            for name, piece in owned_pieces(config, layout, tp_rank, pp_rank, stages):
                boxes[name].append(piece.region)
                held[pp_rank, tp_rank] += math.prod(shape_of(piece.region))
    for entry in stored_entries(config):
        axis, found = entry.axis or 0, boxes.pop(entry.name)
        spans = sorted((box[axis].start, box[axis].stop) for box in found)
        assert [start for start, _ in spans] + [entry.shape[axis]] == [0] + [stop for _, stop in spans]
        assert all(box[n] == range(size) for box in found for n, size in enumerate(entry.shape) if n != axis)
    assert not boxes
    layers, hidden = 105, 20480  # Megatron's formula, which leaves out the last norm.
    assert held.total() == 12 * layers * hidden**2 + 13 * layers * hidden + (50257 + 2048) * hidden + 2 * hidden
    assert round(held.total() / 1e9, 1) == 529.6
    assert max(held.values()) < 1.1 * held.total() / 280


def sparse_dataset(prefix, tokens, documents=1000):
    lengths = np.full(documents, tokens // documents, "<i4")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, documents, documents + 1)
    offsets = np.arange(documents, dtype="<i8") * 2 * (tokens // documents)
    prefix.with_suffix(".idx").write_bytes(b"".join([header, lengths, offsets, np.arange(documents + 1, dtype="<i8")]))
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * tokens)


def cost_of_resuming(prefix, done):
    """Function calls, which stand for time, and peak bytes, to open the data and read a batch after `done` samples."""
    calls = Counter()
    tracemalloc.start()
    sys.setprofile(lambda frame, event, argument: calls.update([event]))
    try:
        blend = Blend([prefix], [1], 2048, 1, 0.01)
        blend.skip(done)
        resumed = Blend([prefix], [1], 2048, 1, 0.01)
        resumed.restore(blend.state())
        samples = resumed.next_batch(32)
        resumed.rows(samples)
        assert samples[0].draw == done
        return calls.total(), tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def test_the_data_order_costs_the_same_for_270_billion_tokens_as_for_27_million(tmp_path):
    costs = []
    for name, tokens in (("small", 27 * 10**6), ("large", 270 * 10**9)):
        sparse_dataset(tmp_path / name, tokens)
        costs.append(cost_of_resuming(tmp_path / name, tokens // 2048 - 32))
        (tmp_path / f"{name}.bin").unlink()
    print(f"\ncalls and bytes: {costs}")
    assert costs[1][0] < 1.5 * costs[0][0]
    assert costs[1][1] < 1.1 * costs[0][1] < 32 << 20
