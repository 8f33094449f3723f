"""Calls on their way to the workers."""

import json

from mtnlg_serve.executor.commands import SLICE_BYTES, CommandQueue, read_requests
from support.fake_backend import make_request


def received(queue):
    """The size and the requests of each command."""
    while queue:
        command = queue.next_command()
        yield len(command), list(read_requests(json.loads(command)[1]))


def test_a_small_call_passes_a_large_one_which_arrives_whole_in_slices():
    queue, small = CommandQueue(source=None), make_request([1])
    large = [make_request([x] * 900, seed=x % 3 or None, stop_ids=[x] * (x % 2)) for x in range(200)]
    queue.add(large)
    queue.add([small])
    sizes, slices = zip(*received(queue), strict=True)
    assert slices[1] == [small] and max(sizes) < 2 * SLICE_BYTES
    assert [request for each in slices for request in each if request != small] == large
    assert {request.call_id for request in large} == {large[0].id}


def test_options_that_the_prompts_share_are_sent_and_built_once():
    queue, first = CommandQueue(source=None), make_request([1], logit_bias=dict.fromkeys(range(20_000), 1.0))
    queue.add([first.model_copy(update={"id": x, "prompt": [x]}) for x in range(500)])
    ((size, requests),) = received(queue)
    assert size < 2 * len(first.model_dump_json())
    assert len(requests) == 500 and all(request.sampling is requests[0].sampling for request in requests)


def test_what_is_cancelled_before_its_turn_is_never_sent():
    queue, (dropped, kept) = CommandQueue(source=None), (make_request([1]), make_request([2], n=2))
    queue.add([dropped])
    queue.add([kept])
    queue.cancel([(dropped.id, None)])
    assert [requests for _, requests in received(queue)] == [[kept]]
