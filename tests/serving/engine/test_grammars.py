"""Constrained decoding in the engine, on a random model that would never write JSON by itself."""

import json

import jsonschema
import pytest

from mtnlg.errors import MtnlgError
from mtnlg_serve import LLM
from mtnlg_serve.engine.messages import SamplingParams
from support.chat_models import POINT, TOOLS, json_schema, save_chat_model, user

ASKED = {"response_format": json_schema(POINT), "n": 6, "seed": 5, "max_tokens": 600}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, speculate=False) as loaded:
        yield loaded


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 3, "top_p": 0.8}, {"frequency_penalty": 1.0}])
def test_replies_follow_the_schema(llm, options):
    for reply in llm.chat(user("A point"), **ASKED, **options):
        jsonschema.validate(json.loads(reply.content), POINT)
        assert reply.finish_reason == "stop"


def test_a_bias_cannot_end_or_break_the_reply(llm):
    (reply,) = llm.chat(user("A point"), **ASKED | {"n": 1}, logit_bias={302: 100.0, 301: 100.0, 305: 100.0})
    jsonschema.validate(json.loads(reply.content), POINT)
    assert max(reply.token_ids) < 301


def test_logprobs_are_the_models_own(llm):
    (reply,) = llm.chat(user("A point"), **ASKED | {"n": 1}, logprobs=True)
    (score,) = llm.score(reply.prompt_token_ids, [reply.token_ids])
    assert [entry["logprob"] for entry in reply.logprobs] == pytest.approx(score.logprobs, abs=1e-4)
    assert b"".join(bytes(entry["bytes"]) for entry in reply.logprobs) == reply.content.encode()


def test_preemption_and_a_draft_model_change_nothing(llm, folder):
    asked = ASKED | {"max_tokens": 150}
    wanted = [reply.token_ids for reply in llm.chat(user("A point"), **asked)]
    with LLM(folder, cache_tokens=192, draft_model=folder) as small:
        assert [reply.token_ids for reply in small.chat(user("A point"), **asked)] == wanted
        assert small._client._engine.scheduler.preemptions > 0
    assert len(set(map(tuple, wanted))) == 6


def test_the_torch_back_end_is_constrained_too_and_alike_with_overlapped_steps(folder):
    replies = []
    for overlap in (False, True):
        with LLM(folder, backend="torch", overlap=overlap) as reference:
            replies += reference.chat(user("A point"), **ASKED | {"n": 1})
    jsonschema.validate(json.loads(replies[0].content), POINT)
    assert (replies[1].token_ids, replies[1].finish_reason) == (replies[0].token_ids, "stop")


def test_a_free_request_is_unchanged_beside_a_constrained_one(llm):
    sampling = SamplingParams(max_tokens=30, seed=1, ignore_eos=True)
    requests = [
        llm._input_processor.generation("The", sampling, grammar=grammar) for grammar in (None, "start: /[0-9]+/")
    ]
    free, constrained = llm._run(requests)
    assert free.tokens == llm.generate("The", max_tokens=30, seed=1, ignore_eos=True)[0].token_ids
    assert constrained.text.isdigit()


def test_a_grammar_that_fails_part_way_fails_only_its_request(llm):
    endless = 'start: "a" never\nnever: never "b"'
    with pytest.raises(MtnlgError, match="part-way"):
        llm._run([llm._input_processor.generation("The", SamplingParams(), grammar=endless)])
    assert llm.chat(user("Hi"), max_tokens=3, ignore_eos=True)[0].finish_reason == "length"


def test_a_reply_can_go_back_into_the_messages(llm):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "plot"}}, "seed": 1}
    (reply,) = llm.chat(user("Plot"), **options)
    (call,) = reply.tool_calls
    jsonschema.validate(json.loads(call["function"]["arguments"]), POINT)
    result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
    (second,) = llm.chat([*user("Plot"), reply.message, result], **options)
    assert second.prompt_token_ids[: len(reply.prompt_token_ids)] == reply.prompt_token_ids
    assert (reply.finish_reason, second.finish_reason) == ("tool_calls", "tool_calls")


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(2500)} | {"2500": {}}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "point"}, "Invalid type"),
        ({"$ref": "#"}, "no reply can satisfy"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"const": float("nan")}, "not JSON compliant"),
        ({"enum": list(range(50_000))}, "100,000 characters"),
        (CHAIN, "too deep"),
    ],
)
def test_bad_schemas_are_refused_before_the_engine(llm, schema, words):
    strict = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}}
    with pytest.raises(MtnlgError, match=f"response_format: .*{words}"):
        llm.chat(user("Hi"), response_format=strict)
