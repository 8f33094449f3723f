"""vLLM's `min_tokens`, `truncate_prompt_tokens`, `cache_salt` and `cached_tokens`, by every way in."""

import functools
from typing import NamedTuple

import pytest

from mtnlg.errors import MtnlgError
from mtnlg_serve import LLM
from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny

pytestmark = pytest.mark.slow
CONTEXT = 1024


class Outcome(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    cached_tokens: int


def as_chat(text):
    return [{"role": "user", "content": text}]


def over_http(server, is_chat, is_stream, text, **options):
    create = server.openai.chat.completions.create if is_chat else server.openai.completions.create
    fields = {"messages": as_chat(text)} if is_chat else {"prompt": text}
    if is_stream:
        parts = list(create(model="tiny", **fields, stream=True, extra_body=options | _WITH_USAGE))
    else:
        parts = [create(model="tiny", **fields, extra_body=options)]
    choices, usage = [choice for part in parts for choice in part.choices], parts[-1].usage
    text = "".join((x.delta if is_stream else x.message).content or "" if is_chat else x.text for x in choices)
    return Outcome(text, usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens)


_WITH_USAGE = {"stream_options": {"include_usage": True}}


def over_grpc(server, is_chat, text, **options):
    if is_chat:
        reply = server.grpc.Chat(pb.ChatRequest(messages=as_chat(text), sampling=options))
    else:
        reply = server.grpc.Generate(pb.GenerateRequest(prompt=text, sampling=options))
    usage, text = reply.usage, reply.choices[0].content if is_chat else reply.choices[0].text
    return Outcome(text, usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)


def in_python(llm, is_chat, text, **options):
    (reply,) = llm.chat(as_chat(text), **options) if is_chat else llm.generate(text, **options)
    text = reply.content if is_chat else reply.text
    return Outcome(text, len(reply.prompt_token_ids), len(reply.token_ids), reply.cached_tokens)


@pytest.fixture(scope="module")
def llm(talker):
    with LLM(talker.model) as loaded:
        yield loaded


@pytest.fixture(params=[f"{way} {route}" for way in ("http", "sse", "grpc", "llm") for route in ("completion", "chat")])
def ask(request, talker, llm):
    way, route = request.param.split()
    options = {"temperature": 0, "max_tokens": 8, "cache_salt": request.node.name}
    if way in ("http", "sse"):
        return functools.partial(over_http, talker, route == "chat", way == "sse", **options)
    function, target = (over_grpc, talker) if way == "grpc" else (in_python, llm)
    return functools.partial(function, target, route == "chat", **options)


def test_nothing_stops_a_reply_before_min_tokens(ask):
    (x,), end = tiny.tokenizer().encode("x"), tiny.tokenizer().eos_id
    for stops in ({"logit_bias": {end: 100, x: 50}}, {"logit_bias": {9: 100, x: 50}, "stop_token_ids": [9]}):
        assert ask("a", **stops).tokens == 1
        assert ask("a", min_tokens=3, **stops)[:3:2] == ("xxx", 4)
    assert ask("a", logit_bias={x: 100}, stop=["x"])[:3:2] == ("", 1)
    assert ask("a", logit_bias={x: 100}, stop=["x"], min_tokens=3)[:3:2] == ("xxx", 4)
    with pytest.raises(Exception, match="min_tokens: it is 9, and max_tokens is 8"):
        ask("a", min_tokens=9)


def test_truncation_keeps_the_end_of_the_prompt(ask):
    end = tiny.TEXT[:200]
    kept = ask(f"One start. {end}", truncate_prompt_tokens=30)
    assert kept.prompt_tokens == 30
    assert ask(f"Another. {end}", truncate_prompt_tokens=30) == kept._replace(cached_tokens=16)
    assert ask("a", truncate_prompt_tokens=30)[:3] == ask("a")[:3]
    assert ask("a b " * 2000, truncate_prompt_tokens=-1).prompt_tokens == CONTEXT - 8
    with pytest.raises(Exception, match="maximum context length is 1024 tokens"):
        ask("a b " * 2000, truncate_prompt_tokens=1500)
    with pytest.raises(Exception, match=r"truncate_prompt_tokens: .*Give 1 or more"):
        ask("a", truncate_prompt_tokens=0)


def test_only_equal_salts_share_a_cached_prefix(ask):
    own = ask.keywords["cache_salt"]
    cold, warm, other = (ask(tiny.TEXT[:200], cache_salt=salt) for salt in (own, own, own + "2"))
    assert (cold.cached_tokens, other.cached_tokens) == (0, 0)
    assert warm == cold._replace(cached_tokens=(cold.prompt_tokens - 1) // 16 * 16)


def test_the_usage_counts_a_cached_prompt_once_for_all_of_its_choices(talker):
    body = {"prompt": [[5] * 40, [6] * 20], "n": 3, "cache_salt": "choices"}
    usages = [talker.post(**body).json()["usage"] for _ in range(2)]
    assert [(x["prompt_tokens"], x["prompt_tokens_details"]["cached_tokens"]) for x in usages] == [(60, 0), (60, 48)]


def test_a_truncated_prompt_gets_the_reply_of_its_last_tokens(llama):
    prompt = list(range(1, 60))
    with LLM(llama.folder) as llm:
        (reply,) = llm.generate(prompt, truncate_prompt_tokens=7, temperature=0, max_tokens=5, ignore_eos=True)
        assert (reply.prompt_token_ids, reply.token_ids) == (prompt[-7:], llama.greedy(prompt[-7:], 5))
        with pytest.raises(MtnlgError, match=r"min_tokens: .* not fit"):
            llm.generate(prompt, min_tokens=llm.context)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": "a b " * 2000}),
        ("completions", {"prompt": "a" * 200_000}),
        ("choose", {"prompt": "a b " * 2000, "choices": ["c"]}),
        ("likelihoods", {"questions": [{"context": [1] * 2000, "choices": [[1]]}]}),
        ("answer", {"context": "a", "question": "a b " * 2000}),
        ("reason", {"question": "a b " * 2000}),
    ],
)
def test_a_prompt_beyond_the_context_has_the_words_that_litellm_looks_for(talker, route, body):
    error = talker.http.post(f"/v1/{route}", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "this model's maximum context length is 1024 tokens" in error["message"].lower()


@pytest.mark.parametrize(("max_tokens", "blames_prompt"), [(1000, True), (1024, False)])
def test_a_reply_that_no_prompt_leaves_room_for_is_not_blamed_on_the_prompt(talker, max_tokens, blames_prompt):
    error = talker.http.post("/v1/completions", json={"prompt": [1] * 30, "max_tokens": max_tokens}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "max_tokens")
    assert "maximum context length is 1024 tokens. Ask for 994 or fewer" in error["message"]
    assert ("prompt is too long" in error["message"]) == blames_prompt
    assert ("input length and `max_tokens` exceed context limit: 30 + 1024 > 1024" in error["message"]) != blames_prompt


VLLM_DEFAULTS = {"best_of": 1, "use_beam_search": False, "length_penalty": 1.0, "skip_special_tokens": True}
VLLM_DEFAULTS |= {"include_stop_str_in_output": False, "return_token_ids": False, "priority": 0, "bad_words": []}
HI = {"messages": [{"role": "user", "content": "Hi"}]}
SHORT = {"max_tokens": 3, "seed": 1, "spaces_between_special_tokens": True, "request_id": "a", "guided_grammar": None}


@pytest.mark.parametrize(
    ("route", "body", "defaults"),
    [
        ("completions", {"prompt": "a"} | SHORT, VLLM_DEFAULTS | {"add_special_tokens": True}),
        ("chat/completions", HI | SHORT, VLLM_DEFAULTS | {"add_special_tokens": False, "echo": False, "documents": []}),
        ("tokenize", {"texts": ["a"]}, {"add_special_tokens": True, "return_token_strs": False}),
        ("tokenize", HI, {"add_special_tokens": False}),
    ],
)
def test_vllms_fields_are_accepted_only_at_their_defaults(talker, route, body, defaults):
    def ask(**more):
        return talker.http.post(f"/v1/{route}", json=body | more).json()

    key = "token_ids" if route == "tokenize" else "choices"
    assert ask(**defaults)[key] == ask()[key]
    for field, value in defaults.items():
        other = not value if isinstance(value, bool) else value + (["a"] if value == [] else 1)
        assert ask(**{field: other})["error"]["param"] == field
        assert field in ask(**{field[:-1]: value})["error"]["message"]
