import pytest
import torch

from mtnlg_serve.backends.base import ForwardBatch, RankInfo, ScheduledSeq
from mtnlg_serve.backends.cpu.library import usable_variants
from support.cpu_models import PRECISIONS, SHAPES, RandomModel, load, random_tokens


@pytest.mark.parametrize("variant", usable_variants()[:1])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", ["gpt", "windowed"])
def test_stages_give_the_bits_of_the_whole_model(variant, precision, shape):
    model, tokens = RandomModel(SHAPES[shape]), random_tokens(40)
    whole = load(model, variant, precision)
    first, last = (load(model, variant, precision, rank_info=RankInfo(stage=stage, stages=2)) for stage in range(2))
    for start, end, rows in ((0, 20, []), (20, 39, [3, 18]), (39, 40, [0])):
        batch = ForwardBatch(tokens[start:end], [ScheduledSeq(start, end - start, [5, 2, 7])], rows)
        assert torch.equal(last.forward(batch, first.hidden_states(batch)).values, whole.forward(batch).values)
