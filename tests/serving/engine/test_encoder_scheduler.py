"""An encoder's scheduler."""

import random

import pytest

from mtnlg_serve.engine.encoder.scheduler import EncoderScheduler
from mtnlg_serve.engine.messages import EncoderInputs, Request, SamplingParams


def request(number, lengths):
    """Each token is its text's index in the request."""
    prompt = [index for index, length in enumerate(lengths) for _ in range(length)]
    texts = EncoderInputs(head="pool", lengths=lengths, boundaries=lengths)
    return Request(id=number, prompt=prompt, sampling=SamplingParams(), max_tokens=0, seed=0, texts=texts)


def owners(batch):
    return [text.state.request.id for text in batch]


def test_a_small_request_waits_one_step_for_a_big_one_and_a_long_text_is_not_starved():
    scheduler = EncoderScheduler(step_tokens=10, max_running=8)
    scheduler.add(request(0, [2] * 1000))
    assert owners(scheduler.schedule()) == [0] * 5
    scheduler.add(request(1, [4]))
    scheduler.add(request(2, [10]))
    assert [owners(scheduler.schedule()) for _ in range(4)] == [[1], [0] * 5, [2], [0] * 5]


def test_a_decoders_long_texts_take_turns_and_short_ones_pass_between_their_chunks():
    scheduler = EncoderScheduler(step_tokens=20, max_running=8, causal=True)
    for number in range(2):
        scheduler.add(request(number, [50, 50]))
    assert owners(scheduler.schedule()) == [0]
    scheduler.add(request(2, [3]))
    assert [owners(scheduler.schedule()) for _ in range(7)] == [[2], [0], [0], [1], [1], [1], [0]]


@pytest.mark.parametrize("causal", [False, True])
def test_under_random_arrivals_and_cancellations_each_text_is_read_once_in_order_and_within_the_limits(causal):
    generator, scheduler = random.Random(0), EncoderScheduler(step_tokens=12, max_running=3, causal=causal)
    waiting, finished, cached = {}, 0, None
    for number in range(2000):
        if number < 1500 and generator.random() < (0.25 if causal else 0.5):
            lengths = generator.choices(range(1, 20 if causal else 13), k=generator.randint(1, 6))
            scheduler.add(request(number, lengths))
            waiting[number] = [[index] * length for index, length in enumerate(lengths)]
        if waiting and generator.random() < 0.1:
            scheduler.remove(cancelled := generator.choice(list(waiting)))
            del waiting[cancelled]
        batch = scheduler.schedule()
        assert bool(batch) == bool(waiting) != scheduler.idle
        assert sum(len(text.tokens) for text in batch) <= 12
        assert set(owners(batch)) <= set(list(waiting)[:3])
        for owner, text in zip(owners(batch), batch, strict=True):
            assert text.tokens == waiting[owner][0][text.before :][: len(text.tokens)] != []
            assert text.before + len(text.tokens) + text.after == len(waiting[owner][0])
            if text.before or text.after:  # No other text has overwritten its earlier chunks, in any step or this one.
                assert not text.before or cached == (owner, text.before)
                assert sum(bool(other.before or other.after) for other in batch) == 1
                cached = owner, text.before + len(text.tokens)
            del waiting[owner][: not text.after]
            if not waiting[owner]:
                scheduler.remove(owner)
                del waiting[owner]
                finished += 1
    assert scheduler.idle and finished > (100 if causal else 500)
