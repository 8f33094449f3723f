"""generation_config.json gives the defaults of requests that leave them out."""

import json
import shutil

import pytest
import torch
import transformers

from mtnlg.errors import MtnlgError
from mtnlg_convert.conversion import convert
from mtnlg_serve import LLM
from mtnlg_serve.v1 import service_pb2
from support.servers import Server, tensors
from support.stand_in_hub import NAME, running
from support.tiny import tokenizer

PROMPT = "The statement"
GREEDY = {"do_sample": True, "top_k": 1, "repetition_penalty": 1.5, "max_new_tokens": 23, "pad_token_id": 0}


def with_settings(saved, folder, settings, file="generation_config.json"):
    shutil.copytree(saved.folder, folder)
    (folder / "generation_config.json").unlink()
    before = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(before | settings))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


def theirs(folder):
    ids = torch.tensor([tokenizer().encode(PROMPT)])
    return transformers.AutoModelForCausalLM.from_pretrained(folder).generate(ids)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        (GREEDY, "generation_config.json"),
        ({"do_sample": False, "temperature": 0.9, "max_length": 30}, "generation_config.json"),
        (
            {"do_sample": True, "min_p": 1, "max_new_tokens": 5, "suppress_tokens": list(range(150))},
            "generation_config.json",
        ),
        ({"do_sample": True, "top_p": 1e-6, "max_length": 25}, "config.json"),
    ],
)
def test_a_bare_request_gets_what_transformers_generates(llama, tmp_path, settings, file):
    folder = with_settings(llama, tmp_path / "model", settings, file)
    with LLM(folder, threads=1) as llm:
        (reply,) = llm.generate(PROMPT)
        assert reply.token_ids == theirs(folder)
        assert llm.chat([{"role": "user", "content": PROMPT}])[0].token_ids == reply.token_ids


@pytest.mark.parametrize("engine", [{"speculate": True}, {"backend": "torch", "overlap": True}], ids=str)
def test_token_rules_are_those_of_transformers(llama, tmp_path, engine):
    base = {"max_new_tokens": 24}
    plain = theirs(with_settings(llama, tmp_path / "plain", base))
    stuck = {"sequence_bias": [[[plain[0]], 30.0], [[plain[0], 7], 60.0]]}
    cases = [
        stuck | {"repetition_penalty": 1.2},
        stuck | {"no_repeat_ngram_size": 2},
        stuck | {"no_repeat_ngram_size": 1, "forced_eos_token_id": 5},
        {"bad_words_ids": [plain[2:4], [plain[9]]], "begin_suppress_tokens": [3]},
        {"begin_suppress_tokens": [plain[0]], "suppress_tokens": [plain[1]]},
        {"eos_token_id": plain[1], "min_new_tokens": 4, "bad_words_ids": [[plain[1]], [3]]},
        {"eos_token_id": 9, "sequence_bias": [[[9], 50.0]], "min_length": 12},
    ]
    for number, settings in enumerate(cases):
        folder = with_settings(llama, tmp_path / str(number), base | settings)
        with LLM(folder, threads=1, **engine) as llm:
            assert llm.generate(PROMPT)[0].token_ids == theirs(folder) != plain, settings


def test_sampling_keeps_the_50_tokens_that_transformers_does(llama, tmp_path):
    settings = {"do_sample": True, "temperature": 50.0, "suppress_tokens": list(range(100))}
    with LLM(with_settings(llama, tmp_path / "model", settings), threads=1) as llm:
        replies = llm.generate([PROMPT] * 6, n=128, max_tokens=1, logit_bias={200: 1})
    tokens = {reply.token_ids[0] for reply in replies}
    assert 40 < len(tokens) <= 50
    assert min(tokens) >= 100


def test_a_request_and_a_task_keep_their_own_settings(llama, tmp_path):
    folder = with_settings(llama, tmp_path / "model", GREEDY | {"max_new_tokens": 2048, "num_beams": 4})
    with pytest.warns(RuntimeWarning, match="num_beams"):
        llm = LLM(folder, threads=1)
    with llm, LLM(llama.folder, threads=1) as plain:
        given = {"top_k": 0, "repetition_penalty": 1.0, "max_tokens": 16, "seed": 1}
        assert llm.generate(PROMPT, **given)[0].token_ids == plain.generate(PROMPT, seed=1)[0].token_ids
        assert len(llm.generate([1, 2], ignore_eos=True)[0].token_ids) == llm.context - 2
    (folder / "chat_template.jinja").unlink()
    with pytest.warns(RuntimeWarning), LLM(folder, threads=1) as llm, LLM(llama.folder, threads=1) as plain:
        assert llm.summarize("a b c", max_tokens=12) == plain.summarize("a b c", max_tokens=12)


def test_a_bad_setting_is_refused_by_name(llama, tmp_path):
    with pytest.raises(MtnlgError, match=r"generation_config\.json: top_p"):
        LLM(with_settings(llama, tmp_path / "model", {"top_p": 95}))


def test_the_whole_file_survives_every_format(llama, tmp_path):
    settings = GREEDY | {"num_beams": 2, "sequence_bias": [[[1, 2], -1.0]]}
    folder = with_settings(llama, tmp_path / "model", settings)
    for to in ("mtnlg", "megatron", "hf"):
        convert(folder, folder := tmp_path / to, to=to)
    assert json.loads((folder / "generation_config.json").read_text()).items() >= settings.items()


@pytest.mark.slow
def test_every_protocol_takes_a_hub_models_defaults_and_its_commit_is_shown(llama, tmp_path, monkeypatch):
    folder = with_settings(llama, tmp_path / "model", GREEDY)
    expected = theirs(folder)
    with running(monkeypatch, tmp_path / "cache") as hub:
        commit = hub.push(folder)
        server = Server(NAME, "--threads", 1)
    with server:
        assert server.banner.endswith(f", from commit {commit}\n")
        assert server.http.get("/v1/models").json()["data"][0]["commit"] == commit
        reply = server.grpc.Generate(service_pb2.GenerateRequest(prompt=PROMPT))
        assert list(reply.choices[0].token_ids) == expected
        assert server.post(prompt=PROMPT).json()["choices"][0]["text"] == reply.choices[0].text
        result = server.triton.infer("tiny", tensors(text_input=PROMPT, exclude_input_in_output=True))
        assert result.as_numpy("text_output")[0].decode() == reply.choices[0].text
