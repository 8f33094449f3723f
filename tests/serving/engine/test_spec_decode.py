"""Time here is simulated: the fake back ends add up what each step would cost."""

import pytest

from mtnlg.config import ModelConfig
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg_serve.engine.spec_decode.draft_model import ModelDrafter
from mtnlg_serve.engine.spec_decode.speculator import Speculator
from support.fake_backend import VOCAB, FakeBackend, hashed_logits, looping_logits, make_engine, make_request, run

DRAFT_CONFIG = ModelConfig(family="gpt", layers=1, hidden=8, heads=1, context=2000, vocab=VOCAB)


def memory_bound(step):
    return 1 + 0.05 * len(step.tokens)


def compute_bound(step):
    return float(len(step.tokens))


def race(requests, model, seconds=memory_bound, draft_model=None, num_blocks=200, step_tokens=64):
    """The simulated time with speculation over that without. The replies must be the same."""
    plain, target = FakeBackend(200, model, seconds), FakeBackend(num_blocks, model, seconds)
    draft = FakeBackend(num_blocks, draft_model, lambda step: 0.1 * seconds(step))
    drafter = draft_model and ModelDrafter(draft, DRAFT_CONFIG, VOCAB, step_tokens)
    speculator = Speculator(SingleRankGroup(), drafter, clock=lambda: target.elapsed + draft.elapsed)
    expected = run(make_engine(200, step_tokens, backend=plain), requests)
    assert run(make_engine(num_blocks, step_tokens, speculator=speculator, backend=target), requests) == expected
    assert all(len(step.tokens) <= step_tokens for step in target.steps + draft.steps)
    assert any(seq.length > 1 for step in target.steps[2:] for seq in step.seqs), "nothing was ever proposed"
    return (target.elapsed + draft.elapsed) / plain.elapsed


def test_ngrams_pay_on_repetitive_text():
    assert race([make_request([0, 1], max_tokens=300, temperature=0)], looping_logits) < 0.5


def test_a_good_draft_model_pays_when_sampling_too():
    assert race([make_request([0, 1], max_tokens=300, seed=3)], hashed_logits, draft_model=hashed_logits) < 0.5


def test_ngrams_cost_little_where_drafts_are_rejected():
    assert race([make_request([0, 1], max_tokens=600, temperature=50.0)], hashed_logits) < 1.03


def test_a_useless_draft_model_is_switched_off():
    request = make_request([0, 1], max_tokens=1000, temperature=0)
    assert race([request], hashed_logits, draft_model=lambda context: -hashed_logits(context)) < 1.04


def test_a_draft_model_prefills_a_long_prompt_only_for_a_long_reply():
    short, long = (make_request([0, 1] * 700, max_tokens=count, seed=3) for count in (6, 500))
    assert race([short], hashed_logits, draft_model=hashed_logits) < 1.03
    assert race([long], hashed_logits, draft_model=hashed_logits) < 0.6


def test_speculation_stops_where_verifying_costs_as_much_as_generating():
    assert race([make_request([0, 1], max_tokens=1000, temperature=1.0)], looping_logits, compute_bound) < 1.05


@pytest.mark.parametrize("draft_model", [None, looping_logits])
@pytest.mark.parametrize(("num_blocks", "step_tokens"), [(200, 64), (9, 12)])
def test_no_option_changes_a_reply(draft_model, num_blocks, step_tokens):
    common = {"logprobs": True, "top_logprobs": 2, "max_tokens": 90}
    requests = [
        make_request([0, 1, 2, 3, 4] * 7, temperature=0.6, n=2, seed=1, top_p=0.9, **common),
        make_request([0, 1, 2, 3, 4] * 4, temperature=0, frequency_penalty=0.1, repetition_penalty=1.1, **common),
        make_request([3], temperature=0.7, stop_ids=[11, 12, 13], prompt_logprobs=True, **common),
    ]
    race(requests, looping_logits, draft_model=draft_model, num_blocks=num_blocks, step_tokens=step_tokens)
