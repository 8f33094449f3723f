import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion

from support import tiny

ENCODE = tiny.tokenizer().encode

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of the completions API.


def complete(server, **fields):
    return server.openai.completions.create(model="tiny", **fields)


def joined(chunks):
    """A stream's choices, as they would be in a plain reply."""
    choices = {}
    for part in (choice.model_dump(warnings=False) for chunk in chunks for choice in chunk.choices):
        whole = choices.setdefault(part["index"], part)
        if whole is not part:
            assert whole["finish_reason"] is None
            whole["text"] += part["text"]
            whole["finish_reason"] = part["finish_reason"]
            for field, values in (part["logprobs"] or {}).items():
                whole["logprobs"][field] += values
    return [choices[index] for index in sorted(choices)]


def test_health_and_models(server):
    assert server.http.get("/health").status_code == 200
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").max_model_len == 80
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        server.openai.completions.create(model="other", prompt="a")


def test_a_reply_has_the_standard_shape_and_transformers_text(server, gpt2):
    prompt = ENCODE("Hello there")
    body = server.post(model="tiny", prompt="Hello there", temperature=0, logprobs=2, stop=None, user="u", best_of=1)
    reply = Completion.model_validate(body.json(), strict=True)
    assert reply.choices[0].text == tiny.tokenizer().decode(gpt2.greedy(prompt, 16))
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 16)


def test_choices_are_numbered_prompt_by_prompt(server):
    options = {"n": 2, "seed": 3, "echo": True}
    texts = [choice.text for choice in complete(server, prompt=["One", "Two"], **options).choices]
    by_ids = complete(server, prompt=[ENCODE("One"), ENCODE("Two")], **options)
    assert [text[:3] for text in texts] == ["One", "One", "Two", "Two"]
    assert [(choice.index, choice.text) for choice in by_ids.choices] == list(enumerate(texts))


@pytest.mark.parametrize("logprobs", [None, 0, 2])
@pytest.mark.parametrize("max_tokens", [0, 3, 60])
@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_equals_the_plain_reply(server, logprobs, max_tokens, echo):
    fields = {"prompt": "Héllo there", "logprobs": logprobs, "max_tokens": max_tokens, "echo": echo}
    fields |= {"seed": 1, "n": 3, "stop": ["e", "th"], "temperature": 1.5}
    plain = complete(server, **fields)
    chunks = list(complete(server, stream=True, stream_options={"include_usage": True}, **fields))
    assert joined(chunks) == joined([plain])
    assert (chunks[-1].choices, chunks[-1].usage) == ([], plain.usage)


def test_echoed_logprobs_are_transformers_with_an_entry_and_an_offset_for_each_token(server, gpt2):
    tokens = ENCODE("Héllo there")
    (choice,) = complete(server, prompt="Héllo there", echo=True, logprobs=1, max_tokens=3, temperature=0).choices
    found = choice.logprobs
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    assert found.token_logprobs[1:] == pytest.approx(gpt2.scores(tokens + gpt2.greedy(tokens, 3)), abs=1e-4)
    best = gpt2.logprobs(tokens).amax(-1).tolist()
    assert [max(top.values()) for top in found.top_logprobs[1 : len(tokens) + 1]] == pytest.approx(best, abs=1e-4)
    assert (found.tokens[:3], found.text_offset[:4]) == (["H", "bytes:\\xc3", "bytes:\\xa9"], [0, 1, 1, 2])
    assert found.text_offset[len(tokens)] == len("Héllo there")
    for token, offset in zip(found.tokens, found.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_probabilities_sum_to_one_over_an_unevenly_split_vocabulary(server):
    reply = complete(server, prompt=[[5, token] for token in range(301)], echo=True, logprobs=0, max_tokens=0)
    assert sum(math.exp(choice.logprobs.token_logprobs[1]) for choice in reply.choices) == pytest.approx(1, abs=1e-5)


def test_prompt_scores_are_the_same_with_a_cold_and_a_warm_prefix_cache(server, gpt2):
    def scores(prompt):
        return complete(server, prompt=prompt, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs

    prompt = list(range(200, 233))
    cold = scores(prompt)
    complete(server, prompt=[*prompt[:32], 7, 8])
    assert scores(prompt) == cold
    assert cold[1:] == pytest.approx(gpt2.scores(prompt), abs=1e-4)


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0.3},
        {"top_p": 0.2},
        {"top_k": 2},
        {"min_p": 0.8},
        {"seed": 2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {"70": 9}},
        {"stop_token_ids": list(range(150))},
    ],
)
def test_each_sampling_field_has_an_effect(server, field):
    base = {"prompt": "The", "seed": 1, "max_tokens": 40, "ignore_eos": True}
    assert server.post(**base | field).json()["choices"] != server.post(**base).json()["choices"]


def test_a_seeded_reply_does_not_depend_on_its_neighbours(server):
    def ask(length):
        return server.post(prompt=[7] * length, seed=7, max_tokens=30, top_p=0.9, ignore_eos=True).json()["choices"]

    with ThreadPoolExecutor(16) as pool:
        crowded = list(pool.map(ask, range(1, 48, 3)))
    assert crowded == [ask(length) for length in range(1, 48, 3)]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": [1] * 81}, "prompt"),
        ({"prompt": "a" * 20_000}, "prompt"),
        ({"prompt": [301]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"max_tokens": 80}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"logit_bias": {"60000": 1}}, "logit_bias"),
        ({"logit_bias": {"\ud800": 1}}, "logit_bias"),
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**64}, "seed"),
        ({"n": 0}, "n"),
        ({"n": 128, "prompt": ["a"] * 11}, "n"),
        ({"prompt": []}, "prompt"),
        ({"stop": ["\ud800"]}, "stop"),
        ({"\ud800": 1}, "\\ud800"),
        ({"stop_token_ids": [999]}, "stop_token_ids"),
        ({"logprobs": 21}, "logprobs"),
        ({"logprobs": True}, "logprobs"),
        ({"best_of": 3}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"temprature": 1}, "temprature"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_gets_a_400_that_names_its_field(server, fields, param):
    response = server.post(**{"prompt": "a"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    "fields", [{"prompt": ""}, {"prompt": [[]]}, {"temperature": 1e-300}, {"top_k": 10**30}, {"seed": -5}]
)
def test_odd_but_valid_requests_are_answered(server, fields):
    assert server.post(**{"prompt": "a", "ignore_eos": True} | fields).json()["usage"]["completion_tokens"] == 16


def test_bad_requests_beside_a_stream_leave_it_unchanged(server):
    fields = {"prompt": "The", "seed": 4, "max_tokens": 70}
    stream = complete(server, stream=True, **fields)
    others = [{"prompt": ""}, {"prompt": [1] * 1025}, {"logit_bias": {"60000": 5}}, {"temperature": 1e-8}]
    assert [server.post(**fields | other).status_code for other in others] == [200, 400, 400, 200]
    assert joined(stream) == joined([complete(server, **fields)])


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b"\xff\xfe\xfd", 400),
        ("POST", "/v1/completions", b"[" * 100_000, 400),
        ("POST", "/v1/answer", b'{"context": %s}' % (b"[" * 64 + b"]" * 64), 400),
        ("POST", "/v1/completions", b" " * (17 << 20), 413),
        ("GET", "/v1/completions", None, 405),
        ("GET", "/nowhere", None, 404),
    ],
    ids=["cut", "list", "bytes", "deep", "nested", "large", "method", "path"],
)
def test_other_errors_get_the_standard_error_body(server, method, path, body, status):
    response = server.http.request(method, path, content=body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert ("64 levels" in response.text) == (b"[[" in (body or b""))
