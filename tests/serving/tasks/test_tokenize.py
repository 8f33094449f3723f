"""Tokenizing texts and chats, and detokenizing, over HTTP, gRPC and `LLM`."""

import itertools
import json

import grpc
import pytest
import transformers

from mtnlg.text import pieces
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_serve import LLM
from mtnlg_serve.tasks import registry, texts
from mtnlg_serve.v1 import service_pb2 as pb
from support import tiny
from support.berts import Bert
from support.servers import Server

pytestmark = pytest.mark.slow
TEMPLATE = (
    "{{ tone }}{% for m in messages %}{{ m.role }}: "
    "{{ m.reasoning_content }}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Hi 日本"}, {"role": "assistant", "content": "So", "reasoning_content": "Hm."}]
FUNCTION = {"name": "f", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
TEXTS = ["Héllo 🙂<|endoftext|> there", "", tiny.TEXT[:9000] * 8]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.save_hf_model(folder := tmp_path_factory.mktemp("chat"), "llama", max_position_embeddings=1024)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with Server(folder, "--threads", 1) as running:
        yield running
        assert not running.complaints()


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1) as loaded:
        yield loaded


def ask(server, route, **body):
    return server.http.post(f"/v1/{route}", json=body).raise_for_status().json()


def test_texts_go_to_transformers_ids_and_back(served, llm, folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs(TEXTS).input_ids
    assert ask(served, "tokenize", texts=TEXTS)["token_ids"] == llm.tokenize(TEXTS).token_ids == expected
    rows = served.grpc.Tokenize(pb.TokenizeRequest(texts=TEXTS)).token_ids
    assert [list(row.ids) for row in rows] == expected
    for skip in (False, True):
        texts = theirs.batch_decode(expected, skip_special_tokens=skip)
        assert ask(served, "detokenize", token_ids=expected, skip_special=skip)["texts"] == texts
        assert served.grpc.Detokenize(pb.DetokenizeRequest(token_ids=rows, skip_special=skip)).texts == texts
        assert llm.detokenize(tuple(map(tuple, expected)), skip_special=skip).texts == texts


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template_kwargs": {"tone": "Be brief."}},
        {"tools": [{"type": "function", "function": FUNCTION}]},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_a_conversation_has_the_ids_that_chat_uses(served, llm, folder, options):
    expected = llm.chat(MESSAGES, max_tokens=1, **options)[0].prompt_token_ids
    if "tools" not in options:  # For a template that writes no calls, the server describes the tools itself.
        flat = {"add_generation_prompt": True} | options | options.get("chat_template_kwargs", {})
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert expected == theirs.apply_chat_template(MESSAGES, **flat).input_ids
    assert llm.tokenize(messages=MESSAGES, **options).token_ids == [expected]
    assert ask(served, "tokenize", messages=MESSAGES, **options)["token_ids"] == [expected]
    fields = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in options.items()}
    if "tools" in options:
        fields["tools"] = [FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}]
    assert served.grpc.Tokenize(pb.TokenizeRequest(messages=MESSAGES, **fields)).token_ids[0].ids == expected
    request = pb.ChatRequest(messages=MESSAGES, sampling={"max_tokens": 1}, **fields)
    assert served.grpc.Chat(request).usage.prompt_tokens == len(expected)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("tokenize", {}, "either them or messages"),
        ("tokenize", {"texts": ["a"], "tools": []}, "goes with messages"),
        ("tokenize", {"messages": MESSAGES, "add_special": True}, "template's"),
        ("tokenize", {"messages": [{"role": "boss", "content": "a"}]}, "role"),
        ("tokenize", {"texts": [""] * 4097}, "4,097 texts"),
        ("tokenize", {"texts": ["a b " * 600_000] * 2}, "4,800,000 bytes"),
        ("tokenize", {"texts": ["a" * 200_000]}, "no end of a word"),
        ("detokenize", {"token_ids": [[999]]}, "no token 999"),
        ("detokenize", {"token_ids": [[1] * 300_000]}, "ids in one list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_says_why(served, route, body, words):
    response = served.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_grpc_has_the_same_limits(served):
    with pytest.raises(grpc.RpcError, match="4,800,000 bytes"):
        served.grpc.Tokenize(pb.TokenizeRequest(texts=["a b " * 600_000] * 2))


def test_the_evaluator_tokenizes_a_document_beyond_a_calls_limit(served, folder):
    from mtnlg_eval.model import MtnlgLM

    texts = ["a", " " * 90_000 + "b", "the" + ("\U0001f642" * 20_000 + " name ") * 54]
    assert len(texts[-1].encode()) > 4 << 20
    assert MtnlgLM(served.url).encode(texts) == Tokenizer.load(folder).encode_batch(texts, add_special=True)


def test_the_tasks_are_those_that_work(served, server, llm):
    assert "chat" in llm.tasks
    for each, has_template in ((served, True), (server, False)):
        tasks = each.http.get("/v1/models/tiny").json()["tasks"]
        assert ("chat" in tasks, "rerank" in tasks) == (has_template, False)
        assert each.grpc.ModelInfo(pb.ModelInfoRequest()).tasks == tasks
        response = each.http.post("/v1/chat/completions", json={"messages": MESSAGES[:1], "max_tokens": 1})
        assert response.is_success == has_template


def test_every_encoder_task_tokenizes_in_pieces_and_pauses_between_them(tmp_path, monkeypatch):
    """A pause is where a server drops the task of a client that has left."""
    long, sizes, pauses = "[MASK] " + ("a" * 120 + " ") * 60, [], []
    with LLM(Bert(tmp_path).folder, threads=1) as encoder:
        calls = [
            lambda: encoder.classify([long] * 9, [long] * 9, truncate=True),
            lambda: encoder.embed([long] * 9).tolist(),
            lambda: encoder.fill_mask([long] * 9),
            lambda: encoder.answers([{"context": long, "question": "a"}] * 9),
            lambda: encoder.tokenize([long] * 9),
        ]
        monkeypatch.setattr(texts, "ROUND_TOKENS", 100)
        expected = [call() for call in calls]
        monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 1000)
        for name in ("encode_batch", "encode_with_offsets"):

            def counted(self, given, *options, original=getattr(Tokenizer, name)):  # noqa: B008
                sizes.append(sum(map(len, given)))
                return original(self, given, *options)

            monkeypatch.setattr(Tokenizer, name, counted)

        def advance(steps, chunks, original=registry.advance):
            pauses.append(sum(sizes))
            return original(steps, chunks)

        monkeypatch.setattr(registry, "advance", advance)
        assert [call() for call in calls] == expected
    assert max(sizes) < 1500
    assert max(after - before for before, after in itertools.pairwise(pauses)) < 4 * len(long)
