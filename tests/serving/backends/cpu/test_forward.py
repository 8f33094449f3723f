import pytest
import torch

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg_serve.backends.base import ForwardBatch, ScheduledSeq
from support.cpu_models import (
    NEOX_SHAPES,
    PRECISIONS,
    SHAPES,
    STEP_TOKENS,
    TOLERANCES,
    RandomModel,
    judged_rows,
    load,
    on_ranks,
    random_tokens,
    relative_error,
    scattered_logits,
    whole_logits,
)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_torch(variant, shape, precision):
    model, tokens = RandomModel(SHAPES[shape], exact_in=precision), random_tokens(151)
    ours = whole_logits(load(model, variant, precision, threads=2), tokens)
    assert (
        relative_error(ours, model.torch_logits(tokens), judged_rows(model.config, precision)) < TOLERANCES[precision]
    )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_have_the_same_bits_in_any_batch_chunks_blocks_and_threads(variant, shape, precision):
    model = RandomModel(SHAPES[shape])
    sequences = [random_tokens(length, seed=length) for length in (1, 17, 70, 145)]
    alone, crowded = load(model, variant, precision), load(model, variant, precision, threads=3)
    expected = [whole_logits(alone, tokens) for tokens in sequences]
    found = scattered_logits(crowded, sequences, seed=f"{shape} {precision}")
    assert len(found) > 100
    assert [place for place, row in found.items() if not torch.equal(row, expected[place[0]][place[1]])] == []


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("shape", "ranks"), [("gpt", 3), ("llama", 2), ("llama", 5), ("experts", 3), ("output norms", 3)]
)
def test_tensor_ranks_together_match_torch(variant, shape, ranks, precision):
    model, tokens = RandomModel(SHAPES[shape], exact_in=precision), random_tokens(40)
    shards = on_ranks(ranks, lambda rank_info: whole_logits(load(model, variant, precision, 2, rank_info), tokens))
    error = relative_error(torch.cat(shards, dim=1), model.torch_logits(tokens), judged_rows(model.config, precision))
    assert error < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_expert_that_no_token_chooses_is_not_read(variant, precision):
    """All scores tie, so every token takes the first three experts, in several chunks. The other rank gets none."""
    model, tokens = RandomModel(SHAPES["experts"], exact_in=precision), random_tokens(151)
    for layer in range(2):
        model.tensors[f"blocks.{layer}.experts.router.weight"].zero_()
    expected = model.torch_logits(tokens)
    for name in ("blocks.0.experts.up.weight", "blocks.1.experts.down.weight"):
        model.tensors[name].unflatten(0, (7, -1))[3:] = torch.nan
    shards = on_ranks(2, lambda rank_info: whole_logits(load(model, variant, precision, 2, rank_info), tokens))
    assert relative_error(torch.cat(shards, dim=1), expected) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(("shape", "ranks"), [("narrow RoPE", 1), ("wide RoPE", 1), ("narrow RoPE", 2)])
def test_parallel_residuals_and_partial_rope_match_torch(variant, shape, ranks, precision):
    model, tokens, rows = RandomModel(NEOX_SHAPES[shape]), random_tokens(40), [0, 17, 39]
    batch = ForwardBatch(tokens, [ScheduledSeq(0, 40, [2, 0, 1])], rows)
    shards = on_ranks(
        ranks, lambda rank_info: load(model, variant, precision, 2, rank_info).forward(batch).values.clone()
    )
    assert relative_error(torch.cat(shards, dim=1), model.torch_logits(tokens)[rows]) < TOLERANCES[precision]


@pytest.mark.parametrize(("precision", "rows"), [("int8", "one-hot"), ("int8", "random"), ("int4", "signs")])
def test_integer_sums_hold_inputs_that_line_up_with_their_weights(variant, precision, rows):
    """Every product then has the same sign. The Hadamard transform makes all of a one-hot row equally large."""
    config = ModelConfig(family="llama", layers=1, hidden=64, heads=1, ffn=64, vocab=64, context=64, tied_head=False)
    model, noise = RandomModel(config), torch.randn(64, 64, generator=torch.Generator().manual_seed(1))
    matrix = {"one-hot": torch.eye(64), "random": torch.linalg.qr(noise).Q, "signs": (noise - 1).sign()}[rows]
    for name, tensor in model.tensors.items():
        if tensor.dim() == 1:
            tensor.fill_(1)
        elif name.startswith(("embedding", "blocks")):
            tensor.copy_(matrix.repeat(len(tensor) // 64, 1))
    tokens = list(range(64))
    ours = whole_logits(load(model, variant, precision), tokens)
    assert relative_error(ours, model.torch_logits(tokens)) < 2 * TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(("name", "gain"), [("attention_norm", 1e7), ("mlp_norm", 1e11)])
def test_huge_scores_and_activations_stay_finite(variant, precision, name, gain):
    model = RandomModel(SHAPES["llama"])
    model.tensors[f"blocks.1.{name}.weight"] *= gain
    model.tensors["blocks.1.mlp_down.weight"] *= 1e-6
    assert whole_logits(load(model, variant, precision), random_tokens(40)).isfinite().all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_nan_shows_and_stays_out_of_the_blocks_next_user(variant, precision):
    model = RandomModel(SHAPES["gpt"])
    model.tensors["embedding.positions.weight"][9, 3] = torch.nan
    backend, tokens = load(model, variant, precision), random_tokens(16)
    clean = whole_logits(backend, tokens[:5])
    assert whole_logits(backend, tokens)[9].isnan().all()
    assert torch.equal(whole_logits(backend, tokens[:5]), clean)


def test_a_long_context_matches_torch(variant):
    model, tokens = RandomModel(SHAPES["llama"].model_copy(update={"context": 1024})), random_tokens(1024)
    backend, blocks = load(model, variant, "fp32", threads=2), range(63, -1, -1)
    for start in range(0, 1024, 128):
        logits = backend.forward(
            ForwardBatch(tokens[start : start + 128], [ScheduledSeq(start, 128, blocks)], range(128))
        )
    assert relative_error(logits.values, model.torch_logits(tokens)[-128:]) < TOLERANCES["fp32"]


def test_a_copied_block_continues_the_sequence(variant):
    backend, tokens = load(RandomModel(SHAPES["llama"]), variant, "int8"), random_tokens(25)
    expected = whole_logits(backend, tokens)
    backend.copy_block(1, 40)
    assert torch.equal(
        backend.forward(ForwardBatch(tokens[20:], [ScheduledSeq(20, 5, [0, 40])], range(5))).values, expected[20:]
    )


@pytest.mark.parametrize(
    ("batch", "reason"),
    [
        (ForwardBatch([131], [ScheduledSeq(0, 1, [0])], []), "outside the vocabulary"),
        (ForwardBatch([1], [ScheduledSeq(0, 1, [64])], []), "outside the cache"),
        (ForwardBatch([1], [ScheduledSeq(16, 1, [0])], []), "too few KV blocks"),
        (ForwardBatch([1], [ScheduledSeq(170, 1, range(11))], []), "outside the context"),
        (ForwardBatch([1], [ScheduledSeq(0, 1, [0])], [1]), "selected row"),
        (ForwardBatch([1], [ScheduledSeq(0, 2, [0])], []), "more than its tokens"),
        (ForwardBatch([1, 2], [ScheduledSeq(0, 1, [0])], []), "fewer than its tokens"),
        (ForwardBatch([1] * (STEP_TOKENS + 1), [ScheduledSeq(0, STEP_TOKENS + 1, range(11))], []), "too many tokens"),
    ],
)
def test_a_batch_that_would_leave_the_buffers_is_refused(variant, batch, reason):
    with pytest.raises(ValueError, match=reason):
        load(RandomModel(SHAPES["odd heads"]), variant, "fp32").forward(batch)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_weights_that_are_not_finite_cannot_be_quantized(variant, precision):
    model = RandomModel(SHAPES["gpt"])
    model.tensors["blocks.1.mlp_up.weight"][3, 4] = torch.inf
    with pytest.raises(MtnlgError, match=r"blocks\.1\.mlp_up\.weight holds NaN or infinity"):
        load(model, variant, precision)
