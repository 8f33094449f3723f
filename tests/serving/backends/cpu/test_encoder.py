from itertools import accumulate, pairwise

import pytest
import torch

from mtnlg.loader import find_model
from mtnlg_serve.backends.base import EncoderForwardBatch, RankInfo
from mtnlg_serve.backends.cpu.library import usable_variants
from support.cpu_models import (
    ENCODER_SHAPES,
    ENCODER_TOKENS,
    PRECISIONS,
    TOLERANCES,
    RandomModel,
    load,
    on_ranks,
    random_encoder_batch,
    relative_error,
)
from support.tiny import save_hf_bert

fastest_variant = pytest.mark.parametrize("variant", usable_variants()[:1])
MIXED = random_encoder_batch(1, 17, 170, 2, 33, 64)


def sequences_of(batch):
    for start, end in pairwise([0, *accumulate(batch.lengths)]):
        yield EncoderForwardBatch(batch.tokens[start:end], batch.segments[start:end], [end - start], range(end - start))


@pytest.mark.parametrize("kind", ["bert", "distilbert", "megatron-bert"])
def test_states_match_transformers(kind, tmp_path):
    theirs, batch, expected = save_hf_bert(tmp_path, "Model", kind), random_encoder_batch(80, 1, 19), []
    for tokens, segments, *_ in sequences_of(batch):
        types = {} if kind == "distilbert" else {"token_type_ids": torch.tensor([segments])}
        expected.append(theirs(torch.tensor([tokens]), **types).last_hidden_state[0].detach())
    for variant in usable_variants():
        ours = load(find_model(tmp_path), variant, "fp32", threads=2).read(batch)
        torch.testing.assert_close(ours, torch.cat(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", ENCODER_SHAPES)
def test_states_match_torch_with_the_same_bits_in_any_batch_rows_and_threads(variant, shape, precision):
    model = RandomModel(ENCODER_SHAPES[shape], exact_in=precision)
    alone, crowded = load(model, variant, precision), load(model, variant, precision, threads=3)
    states = torch.cat([alone.read(sequence).clone() for sequence in sequences_of(MIXED)])
    assert relative_error(states, model.torch_states(MIXED)) < TOLERANCES[precision]
    for rows in (MIXED.output_indices, [0, 1, *range(19, 180, 2), 286]):
        assert torch.equal(crowded.read(MIXED._replace(output_indices=rows)), states[list(rows)])


@fastest_variant
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("shape", "ranks"), [("post-norm", 2), ("pre-norm", 3)])
def test_tensor_ranks_agree_and_match_torch(variant, shape, ranks, precision):
    model = RandomModel(ENCODER_SHAPES[shape], exact_in=precision)
    batch = random_encoder_batch(9, 31)._replace(output_indices=[0, 9, 39])
    first, *others = on_ranks(
        ranks, lambda rank_info: load(model, variant, precision, 2, rank_info).read(batch).clone()
    )
    assert relative_error(first, model.torch_states(batch)) < TOLERANCES[precision]
    assert all(torch.equal(first, other) for other in others)


@fastest_variant
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("shape", ["post-norm", "pre-norm"])
def test_stages_give_the_bits_of_the_whole_model(variant, shape, precision):
    model, batch = RandomModel(ENCODER_SHAPES[shape]), random_encoder_batch(9, 31)._replace(output_indices=[0, 9, 39])
    first, last = (load(model, variant, precision, rank_info=RankInfo(stage=stage, stages=2)) for stage in range(2))
    assert torch.equal(last.read(batch, first.read(batch)), load(model, variant, precision).read(batch))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_nan_shows_in_all_of_its_sequence_and_in_no_other(variant, precision):
    model, batch = RandomModel(ENCODER_SHAPES["wide heads"]), random_encoder_batch(5, 12, 7)
    model.tensors["embedding.positions.weight"][9, 3] = torch.nan
    spoilt = load(model, variant, precision).read(batch).isnan().any(1)
    assert spoilt.tolist() == [False] * 5 + [True] * 12 + [False] * 7


@fastest_variant
@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        (EncoderForwardBatch([131], [0], [1], [0]), "outside the vocabulary"),
        (EncoderForwardBatch([1], [2], [1], [0]), "segment is not one of the model's"),
        (EncoderForwardBatch([1, 2], [0], [2], [0]), "2 tokens but 1 segments"),
        (EncoderForwardBatch([1], [0], [2], [0]), "more than its tokens"),
        (EncoderForwardBatch([1, 2], [0, 0], [1, -1], [0]), "fewer than its tokens"),
        (EncoderForwardBatch([1, 2], [0, 0], [2], [1, 0]), "selected rows"),
        (random_encoder_batch(171), "outside the context"),
        (random_encoder_batch(*[1] * (ENCODER_TOKENS + 1)), "too many tokens"),
    ],
)
def test_a_batch_that_would_leave_the_buffers_is_refused(variant, batch, reason):
    with pytest.raises(ValueError, match=reason):
        load(RandomModel(ENCODER_SHAPES["wide heads"]), variant, "fp32").read(batch)
