import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg_serve.engine.block_manager import BlockManager
from support.fake_backend import FakeBackend, hashed_logits, make_engine, make_request, run
from support.workloads import TEXT, generations, scorings


def log_softmax(context):
    logits = hashed_logits(context)
    return logits - np.log(np.exp(logits).sum())


@settings(max_examples=60)
@given(
    requests=st.lists(generations | scorings, min_size=1, max_size=6),
    num_blocks=st.sampled_from([5, 7, 40]),
    step_tokens=st.sampled_from([2, 7, 16, 100]),
    max_sequences=st.sampled_from([1, 2, 16]),
    prefix_cache=st.booleans(),
)
def test_every_request_gets_what_it_gets_alone(requests, num_blocks, step_tokens, max_sequences, prefix_cache):
    engine = make_engine(num_blocks, step_tokens, max_sequences, prefix_cache)
    together = run(engine, requests)
    alone = {}
    for request in requests:
        alone |= run(make_engine(prefix_cache=False), [request])
    assert together == alone
    assert len(together) == sum(request.choices for request in requests)
    assert all(len(result["finish"]) == 1 for result in together.values())
    assert all(len(step.tokens) <= step_tokens and len(step.seqs) <= max_sequences for step in engine.backend.steps)


def test_tokens_and_logprobs_are_the_models():
    request = make_request(TEXT[:40], max_tokens=20, temperature=0, logprobs=True, prompt_logprobs=True)
    (result,) = run(make_engine(step_tokens=9), [request]).values()
    tokens = TEXT[:40] + result["tokens"]
    assert result["tokens"] == [hashed_logits(tokens[:end]).argmax() for end in range(40, 60)]
    found = [logprob for logprob, _ in result["prompt_logprobs"] + result["logprobs"]]
    assert found == pytest.approx([log_softmax(tokens[:end])[tokens[end]] for end in range(1, 60)], abs=1e-5)


def test_preemption_changes_no_reply():
    requests = [make_request(TEXT[start : start + 5], max_tokens=60, seed=start, logprobs=True) for start in range(6)]
    cramped = make_engine(num_blocks=8)
    assert run(cramped, requests) == run(make_engine(), requests)
    assert cramped.scheduler.preemptions > 0


def test_a_long_prompt_does_not_stall_a_stream():
    engine = make_engine(step_tokens=16)
    run(engine, [make_request([1], max_tokens=30), make_request(TEXT[:200], max_tokens=1)])
    assert [step.seqs[0].start for step in engine.backend.steps] == list(range(30))


def test_a_shared_prefix_is_computed_once_even_within_a_step():
    engine = make_engine()
    run(engine, [make_request([*TEXT[:160], own], max_tokens=1) for own in range(5)])
    assert (len(engine.backend.steps), engine.backend.tokens_computed) == (1, 160 + 5)
    run(engine, [make_request([*TEXT[:160], 9], max_tokens=1)])
    assert engine.backend.tokens_computed == 160 + 6


def test_eviction_takes_the_end_of_the_oldest_prefix():
    engine = make_engine(num_blocks=6)
    run(engine, [make_request(TEXT[:65], max_tokens=1)])
    run(engine, [make_request(TEXT[100:133], max_tokens=1)])
    before = engine.backend.tokens_computed
    run(engine, [make_request(TEXT[:65], max_tokens=1)])
    assert engine.backend.tokens_computed - before == 65 - 48


def test_prompt_logprobs_are_the_same_cold_and_warm():
    engine = make_engine()
    scored, overlapping = make_request(TEXT[:33], max_tokens=0, prompt_logprobs=True), make_request(TEXT[:50])
    cold = run(engine, [scored])
    run(engine, [overlapping])
    assert run(engine, [scored]) == cold
    assert len(cold[scored.id, 0]["prompt_logprobs"]) == 32


def test_choices_share_their_prompt_without_the_prefix_cache():
    engine = make_engine(prefix_cache=False)
    results = run(engine, [make_request(TEXT[:100], n=4, max_tokens=8)])
    assert engine.backend.tokens_computed == 99 + 4 * 8
    assert len({tuple(result["tokens"]) for result in results.values()}) == 4


def test_scoring_computes_the_context_once_and_scores_only_the_endings():
    engine, endings = make_engine(prefix_cache=False), [[1, 2, 3], [4], [5, 6]]
    request = make_request(TEXT[:100], endings, max_tokens=0)
    results = run(engine, [request])
    assert engine.backend.tokens_computed == 99 + 6
    for choice, ending in enumerate(endings):
        expected = [log_softmax(TEXT[:100] + ending[:end])[token] for end, token in enumerate(ending)]
        assert [score for score, _ in results[request.id, choice]["prompt_logprobs"]] == pytest.approx(expected, 1e-5)


def test_scoring_a_long_prompt_bounds_the_rows_of_a_step():
    engine = make_engine()
    run(engine, [make_request(TEXT, max_tokens=0, prompt_logprobs=True)])
    assert [len(step.logits_indices) for step in engine.backend.steps] == [128, 128, 43]


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_cancelled_request_leaves_at_once_and_disturbs_nobody(steps):
    dropped, kept = make_request(TEXT[:40], n=3, max_tokens=50), make_request(TEXT[:45], max_tokens=5)
    engine = make_engine(step_tokens=16, max_sequences=2)
    engine.add(dropped)
    for _ in range(steps):
        engine.step()
    engine.cancel(dropped.id)
    assert engine.idle
    assert run(engine, [kept])[kept.id, 0] == run(make_engine(), [kept])[kept.id, 0]


def test_the_other_choices_go_on_when_the_first_is_cancelled_early():
    request, engine = make_request(TEXT[:40], n=3, prompt_logprobs=True), make_engine(step_tokens=16)
    engine.add(request)
    engine.step()
    engine.cancel(request.id, 0)
    expected = run(make_engine(), [request])
    del expected[request.id, 0]
    assert run(engine, []) == expected


def test_logits_that_are_not_finite_end_only_their_own_request():
    backend = FakeBackend(64, lambda context: hashed_logits(context) * (np.nan if context[0] == 7 else 1))
    requests = [make_request([7]), make_request([7], top_p=0.5, logprobs=True), make_request([8])]
    results = run(make_engine(backend=backend), requests)
    assert [results[request.id, 0]["finish"] for request in requests] == [["error"], ["error"], ["length"]]


def test_freed_blocks_are_reused_before_untouched_ones():
    engine = make_engine(prefix_cache=False)
    for start in range(5):
        run(engine, [make_request(TEXT[start : start + 20], max_tokens=3)])
    assert (engine.backend.cache[2:] == 255).all()


def test_the_audit_finds_a_leaked_block():
    manager = BlockManager(4)
    used = [manager.allocate(), manager.allocate()]
    manager.audit(used)
    with pytest.raises(RuntimeError, match="reference counts"):
        manager.audit(used[:1])
