"""How calls share the steps, the sequence slots and the KV blocks. Time is counted in steps, on the fake back end."""

import itertools
import random
from collections import Counter

import pytest

from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.messages import join_in_call
from mtnlg_serve.engine.overlap_engine import OverlappingEngine
from mtnlg_serve.engine.scheduler import SchedulerConfig
from mtnlg_serve.engine.step_budget import StepCosts
from support.fake_backend import VOCAB, FakeBackend, make_engine, make_request, run

COSTS = StepCosts(step=15, attention=0.01, sequence=1, inspection=2)


def engine_with(num_blocks=512, step_tokens=128, max_sequences=32, prefix_cache=True, kind=Engine):
    return kind(FakeBackend(num_blocks), SchedulerConfig(num_blocks, step_tokens, max_sequences, prefix_cache, COSTS))


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


def call(*requests):
    join_in_call(requests)
    return list(requests)


def start(engine, requests, steps=0):
    for request in requests:
        engine.add(request)
    for _ in range(steps):
        engine.step()
    return requests


def steps_for(engine, request):
    """The steps from the request's arrival to its end."""
    engine.add(request)
    first = len(engine.backend.steps)
    while engine.is_open(request.id):
        engine.step()
    return engine.backend.steps[first:]


NEIGHBOURS = {
    "a long prompt": lambda: [make_request(text(4000, 0))],
    "a long scored prompt": lambda: [make_request(text(4000, 0), prompt_logprobs=True)],
    "many prompts": lambda: call(*(make_request(text(60, seed), max_tokens=100) for seed in range(300))),
    "many choices": lambda: [make_request([1], n=128, max_tokens=100)],
    "many endings": lambda: call(
        *(make_request([x], [text(9, y) for y in range(128)], max_tokens=0) for x in range(9))
    ),
    "a full cache": lambda: call(*(make_request(text(1020, seed), max_tokens=100) for seed in range(20))),
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
@pytest.mark.parametrize("head_start", [0, 7])
def test_a_short_call_takes_as_many_steps_as_alone_and_they_are_light(neighbour, head_start):
    engine = engine_with()
    heavy = start(engine, NEIGHBOURS[neighbour](), head_start)
    steps = steps_for(engine, make_request([5, 6], max_tokens=4))
    assert len(steps) == 4 and engine.is_open(heavy[-1].id)
    assert max(len(step.tokens) for step in steps) <= 2 + 4 * COSTS.step


def test_long_prompts_take_turns():
    engine = engine_with()
    first = start(engine, [make_request(text(4000, 0), max_tokens=1)], steps=2)
    steps = steps_for(engine, make_request(text(1000, 1), max_tokens=1))
    assert engine.is_open(first[0].id)
    assert 1500 < sum(len(step.tokens) for step in steps) < 2500


def test_a_long_prompt_ends_though_short_calls_never_stop():
    engine, long = engine_with(), make_request(text(1000, 0), max_tokens=1)
    engine.add(long)
    for seed in range(1, 400):  # A short call that could fill the step is always waiting.
        arrivals = [make_request(text(128, seed), max_tokens=1)] if len(engine.scheduler.running) < 3 else []
        start(engine, arrivals, steps=1)
    assert not engine.is_open(long.id)


def test_a_prompt_that_needs_the_whole_cache_starts_though_short_calls_never_stop():
    engine, long = engine_with(num_blocks=16), make_request(text(250, 0), max_tokens=1)
    for step in range(30):
        start(engine, [make_request(text(5, step), max_tokens=4), *[long] * (step == 5)], steps=1)
    assert not engine.is_open(long.id)


def test_calls_divide_the_slots():
    engine = engine_with(max_sequences=12)
    for _ in range(3):
        start(engine, [make_request([1], n=50, max_tokens=100)], steps=6)
    assert list(Counter(each.request.id for each in engine.scheduler.running).values()) == [4, 4, 4]


@pytest.mark.parametrize("room", [{"max_sequences": 1}, {"num_blocks": 40}])
def test_with_room_for_one_sequence_a_call_waits_for_one_and_not_for_a_whole_call(room):
    engine = engine_with(**room)
    bulk = start(engine, call(*(make_request(text(600, seed), max_tokens=2) for seed in range(5))), steps=1)
    steps_for(engine, make_request(text(600, 9), max_tokens=2))
    assert [engine.is_open(request.id) for request in bulk] == [False, True, True, True, True]


def test_a_preempted_reply_goes_on_before_a_waiting_call_starts():
    engine = engine_with(num_blocks=4, max_sequences=2, prefix_cache=False)
    _, preempted, waiting = start(engine, [make_request(text(size, size), max_tokens=40) for size in (1, 2, 20)])
    while engine.is_open(preempted.id):
        engine.step()
    assert engine.scheduler.preemptions and engine.is_open(waiting.id)


def random_call(rng, longest):
    shared, requests = text(rng.choice([0, 16, 40]), 0), []
    for _ in range(rng.choice([1, 1, 1, 5])):
        prompt = (shared + text(rng.choice([1, 9, 70, 400]), rng.random()))[: longest - 12]
        if rng.random() < 0.25:
            endings = [text(rng.randint(1, 12), rng.random()) for _ in range(rng.choice([1, 10]))]
            requests.append(make_request(prompt, endings, max_tokens=0))
        else:
            options = {"n": rng.choice([1, 1, 2, 10]), "max_tokens": rng.choice([1, 3, 12]), "seed": rng.randrange(9)}
            requests.append(make_request(prompt, prompt_logprobs=len(prompt) < 60 and rng.random() < 0.2, **options))
    return call(*requests)


@pytest.mark.parametrize("seed", range(12))
def test_under_random_arrivals_and_departures_each_call_ends_with_its_own_reply_and_frees_its_blocks(seed):
    rng, steps = random.Random(seed), itertools.count()
    blocks, tokens, slots = rng.choice([4, 12, 40]), rng.choice([8, 64, 512]), rng.choice([1, 3, 32])
    engine = engine_with(blocks, tokens, slots, rng.random() < 0.7, rng.choice([Engine, OverlappingEngine]))
    first, *later = calls = [random_call(rng, 16 * blocks) for _ in range(6)]
    leaving, leaves_at = rng.choice(calls), rng.randrange(5, 20)

    def come_and_go():
        step = next(steps)
        assert step < 5000, "the calls keep each other from ending"
        if later and (rng.random() < 0.3 or engine.idle):
            start(engine, later.pop())
        for request in leaving if step == leaves_at else ():
            engine.cancel(request.id)
        if later and engine.idle:
            start(engine, later.pop())

    together = run(engine, first, come_and_go)
    for request in (request for each in calls if each is not leaving for request in each):
        assert run(make_engine(), [request]).items() <= together.items()
    assert all(0 < len(step.tokens) <= tokens and len(step.seqs) <= slots for step in engine.backend.steps)
    assert engine.scheduler.num_used_blocks == 0
