"""The pipeline's and the overlapping engine's bookkeeping, on the fake back end, against one step at a time."""

import collections
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtnlg.model.kv_cache import CacheLayout
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.overlap_engine import OverlappingEngine
from mtnlg_serve.engine.pipeline_engine import PipelineEngine
from mtnlg_serve.engine.scheduler import SchedulerConfig
from support.fake_backend import FakeBackend, hashed_logits, make_engine, make_request, plain_engine, run
from support.workloads import TEXT, generations, prompts, scorings

plain_generations = st.builds(
    make_request,
    prompts,
    stop_ids=st.sampled_from([(), (3,), (1, 2, 3, 4)]),
    max_tokens=st.sampled_from([1, 2, 25]),
    temperature=st.sampled_from([0.0, 1.0]),
    n=st.integers(1, 3),
)
cramped_configs = st.builds(
    lambda spare, layout, **rest: SchedulerConfig(layout.num_blocks(80) + spare, cache_layout=layout, **rest),
    spare=st.sampled_from([0, 2, 35]),
    layout=st.sampled_from([CacheLayout(*each) for each in [(), (0, 1, 1), (0, 1, 18), (1, 2, 5), (2, 1, 17)]]),
    step_tokens=st.sampled_from([2, 7, 100]),
    max_sequences=st.sampled_from([1, 3, 16]),
    prefix_cache=st.booleans(),
    long_above=st.sampled_from([None, 20, 36]),
)
ROOMY = SchedulerConfig(num_blocks=64, step_tokens=512, max_sequences=64, prefix_cache=True)


class QueuePipe:
    def __init__(self, stage, stages, queues, events):
        self.stage, self.stages, self._queues, self._events = stage, stages, queues, events

    def send_hidden(self, hidden):
        self._events.append("start")
        self._queues["on", self.stage + 1].put(hidden)

    def receive_hidden(self, tokens):
        return self._queues["on", self.stage].get(timeout=20)

    def send_back(self, data):
        for stage in range(self.stage):
            self._queues["back", stage].put(json.dumps(data))

    def receive_back(self):
        self._events.append("finish")
        return json.loads(self._queues["back", self.stage].get(timeout=20))


def as_json(results):
    return {key: json.loads(json.dumps(result)) for key, result in results.items()}


def run_and_cancel(engine, requests, cancel_at=None):
    """The first request is cancelled after step `cancel_at`, and left out of the results."""
    steps = iter(range(1 << 30))
    results = run(engine, requests, lambda: next(steps) == cancel_at and engine.cancel(requests[0].id))
    return as_json({key: each for key, each in results.items() if cancel_at is None or key[0] != requests[0].id})


def backend_for(config):
    return FakeBackend(config.num_blocks, layout=config.cache_layout, long_above=config.long_above)


def run_stages(stages, config, requests, cancel_at=None):
    """The first stage's results, back end, and order of starting and finishing batches."""
    queues = {(way, stage): queue.SimpleQueue() for way in ("on", "back") for stage in range(stages)}
    events = [[] for _ in range(stages)]
    pipes = [QueuePipe(stage, stages, queues, events[stage]) for stage in range(stages)]
    engines = [PipelineEngine(backend_for(config), config, pipe) for pipe in pipes]
    with ThreadPoolExecutor(stages) as threads:
        results = list(threads.map(lambda engine: run_and_cancel(engine, requests, cancel_at), engines))
    assert all(each == results[0] for each in results)
    return results[0], engines[0], events[0]


@settings(max_examples=80)
@given(
    requests=st.lists(plain_generations | generations | scorings, min_size=1, max_size=6),
    config=cramped_configs,
    stages=st.integers(2, 4),
    cancel_at=st.none() | st.integers(0, 8),
)
def test_no_engine_changes_a_result_with_windows_longrope_or_a_cramped_cache(requests, config, stages, cancel_at):
    expected = run_and_cancel(plain_engine(config.cache_layout, config.long_above), requests, cancel_at)
    assert run_and_cancel(Engine(backend_for(config), config), requests, cancel_at) == expected
    assert run_stages(stages, config, requests, cancel_at)[0] == expected
    assert run_and_cancel(OverlappingEngine(backend_for(config), config), requests, cancel_at) == expected


def test_preemption_waits_for_the_steps_in_flight():
    requests = [make_request(TEXT[start : start + 5], max_tokens=60, seed=start) for start in range(6)]
    expected, config = run_and_cancel(make_engine(), requests), SchedulerConfig(8, 512, 64, True)
    results, first_stage, _ = run_stages(3, config, requests)
    overlapping = OverlappingEngine(FakeBackend(config.num_blocks), config)
    assert results == run_and_cancel(overlapping, requests) == expected
    assert first_stage.scheduler.preemptions > 0 < overlapping.scheduler.preemptions


def in_flight_at_each_start(events):
    depths = np.cumsum([1 if event == "start" else -1 for event in events])
    return [depth for depth, event in zip(depths, events, strict=True) if event == "start"]


def test_streams_divide_evenly_into_a_batch_for_each_stage():
    _, engine, events = run_stages(3, ROOMY, [make_request([token], max_tokens=21) for token in range(12)])
    assert collections.Counter(len(step.seqs) for step in engine.backend.steps) == {4: 63}
    assert in_flight_at_each_start(events) == [1, 2, *[3] * 61]


def test_the_chunks_of_one_prompt_fill_the_pipeline():
    _, _, events = run_stages(3, SchedulerConfig(64, 20, 4, True), [make_request(TEXT[:100], max_tokens=1)])
    assert in_flight_at_each_start(events) == [1, 2, 3, 3, 3]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5, "top_p": 0.5, "min_p": 0.1},
        {"frequency_penalty": 1.0, "logit_bias": {3: 2.0}},
        {"logprobs": True},
    ],
)
def test_no_sampling_option_ends_the_overlap(options):
    engine = OverlappingEngine(FakeBackend(ROOMY.num_blocks), ROOMY)
    run(engine, [make_request([1], max_tokens=10), make_request([2], max_tokens=10, **options)])
    assert [bool(step.pending_tokens) for step in engine.backend.steps] == [False] + [True] * 9


@pytest.mark.parametrize("factor", [np.nan, np.inf])
def test_logits_that_are_not_finite_end_only_their_own_request_under_overlap(factor):
    backend = FakeBackend(ROOMY.num_blocks, lambda context: hashed_logits(context) * (factor if context[0] == 7 else 1))
    requests = [make_request([7]), make_request([7], top_p=0.5, logprobs=True), make_request([8])]
    results = run(OverlappingEngine(backend, ROOMY), requests)
    assert [results[request.id, 0]["finish"] for request in requests] == [["error"], ["error"], ["length"]]
