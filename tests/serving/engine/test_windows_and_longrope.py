"""What windows and longrope mean for the KV cache. test_steps_in_flight.py mixes them with everything else."""

import pytest

from mtnlg.config import ModelConfig
from mtnlg.model.kv_cache import CacheLayout, cache_layout
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg_serve.engine.spec_decode.draft_model import ModelDrafter
from mtnlg_serve.engine.spec_decode.speculator import Speculator
from mtnlg_serve.executor.memory_budget import cache_tokens
from mtnlg_serve.settings import Settings
from support.fake_backend import VOCAB, FakeBackend, hashed_logits, make_engine, make_request, plain_engine, run
from support.workloads import TEXT

MISTRAL, GEMMA = CacheLayout(0, 1, 20), CacheLayout(1, 5, 20)
GEMMA_27B = ModelConfig(
    family="llama",
    **{"layers": 62, "hidden": 5376, "heads": 32, "kv_heads": 16, "head_size": 128, "ffn": 21504, "vocab": 262208},
    **{"context": 131072, "window": 1024, "full_attention_layers": range(5, 62, 6), "tied_head": True},
)


@pytest.mark.parametrize(("layout", "most"), [(MISTRAL, 3), (GEMMA, 19 + 5 * 3)])
def test_a_windowed_layer_keeps_only_its_window(layout, most):
    request, used = make_request(TEXT[:200], max_tokens=100), []
    engine = make_engine(most, backend=FakeBackend(most, layout=layout))
    found = run(engine, [request], lambda: used.append(engine.scheduler.num_used_blocks))
    assert found == run(plain_engine(layout), [request])
    assert (max(used), engine.scheduler.preemptions) == (most, 0)


@pytest.mark.parametrize("layout", [MISTRAL, GEMMA])
def test_a_cached_prefix_needs_only_its_last_window(layout):
    count = 12 * layout.full_groups + 4 * layout.window_groups  # The early blocks of the windows are evicted.
    engine = make_engine(count, step_tokens=16, backend=FakeBackend(count, layout=layout))
    run(engine, [make_request(TEXT[:161], max_tokens=1)])
    for shared, computed in [(160, 1), (96, 97)]:
        before, request = engine.backend.tokens_computed, make_request([*TEXT[:shared], 9], max_tokens=1)
        assert run(engine, [request]) == run(plain_engine(layout), [request])
        assert engine.backend.tokens_computed - before == computed


def test_a_sequence_is_long_at_every_position_once_it_passes_the_original_context():
    engine = make_engine(step_tokens=9, backend=FakeBackend(64, long_above=40))
    for length in (36, 40, 41, 36):  # Each finds the other kind in the prefix cache.
        (result,) = run(engine, [make_request(TEXT[:length], max_tokens=8, temperature=0)]).values()
        tokens = TEXT[:length] + result["tokens"]
        contexts = [tokens[:end][:: -1 if end > 40 else 1] for end in range(length, length + 8)]
        assert result["tokens"] == [hashed_logits(context).argmax() for context in contexts]
    assert engine.scheduler.preemptions == 0


def test_each_ending_is_scored_with_the_frequencies_of_its_own_length():
    def scores(endings):
        request = make_request(TEXT[:38], endings, max_tokens=0).model_copy(update={"score_from": 35})
        results = run(make_engine(backend=FakeBackend(64, long_above=40)), [request])
        return [results[request.id, choice] for choice in range(len(endings))]

    for endings in ([[1], [1, 2, 3], [2, 2]], [[1, 2, 3], [1]]):
        assert scores(endings) == [scores([ending])[0] for ending in endings]


@pytest.mark.parametrize("count", [40, 200])
def test_speculation_changes_no_reply_with_windows_and_longrope(count):
    requests = [make_request(TEXT[:length], max_tokens=70, seed=length, n=2) for length in (3, 30)]
    target = FakeBackend(count, layout=GEMMA, long_above=50)
    draft = FakeBackend(count, seconds=lambda step: 0.01, layout=GEMMA.for_draft())
    config = ModelConfig(family="gpt", layers=1, hidden=8, heads=1, context=2000, vocab=VOCAB)
    drafter = ModelDrafter(draft, config, VOCAB, 512)
    speculator = Speculator(SingleRankGroup(), drafter, clock=lambda: target.elapsed + draft.elapsed)
    found = run(make_engine(count, speculator=speculator, backend=target), requests)
    assert found == run(plain_engine(GEMMA, 50), requests)
    assert any(x.sequence_length <= 50 < x.start + x.length for step in target.steps for x in step.seqs)


@pytest.mark.parametrize("pp", [1, 2, 3])
def test_gemma_3_27b_has_its_whole_context_where_full_layers_would_not(pp):
    layout, settings, free = cache_layout(GEMMA_27B, pp), Settings(pp=pp), (10 + 68 // pp) << 30
    tokens = cache_tokens([GEMMA_27B], settings, "bf16", free, on_gpu=True)
    assert tokens < GEMMA_27B.context == layout.context(GEMMA_27B, tokens // 16 * layout.groups)
    assert 62 / pp <= layout.max_depth(GEMMA_27B, pp) * layout.groups <= 1.2 * 62 / pp
    assert tokens * layout.groups * layout.max_depth(GEMMA_27B, pp) * 2 * 16 * 128 * 2 < free - 54e9 / pp


def test_windows_that_save_nothing_leave_one_group():
    assert cache_layout(GEMMA_27B.model_copy(update={"window": 131072})) == CacheLayout()
