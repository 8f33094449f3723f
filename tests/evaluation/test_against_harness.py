"""The unmodified harness, with its transformers back end, is the oracle."""

import gzip
import json
import math
import runpy
import sys
from functools import partialmethod

import lm_eval
import pytest
import torch
import yaml
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager
from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

from evaluation.sets import ITEMS
from mtnlg_eval.tasks.catalog import GROUPS, TASKS
from mtnlg_eval.tasks.glue import GLUE
from mtnlg_eval.tasks.harness import read_definition
from support import tiny
from support.servers import Server

pytestmark = pytest.mark.slow
STOCK = [name for name, task in TASKS.items() if task.definition and isinstance(task.definition, str)]
DECODER_TASKS = [name for name, task in TASKS.items() if task not in GLUE]
LIKELIHOOD_TASKS = ",".join([*STOCK, "hans"])
OWN_SHOTS = {"lambada", "lambada-cloze", "race-h"}  # The stock harness may give these an item as its own shot.


def stock_run(client, names, shots, arguments=None):
    """The harness's own files, data loading, shots and metrics. By our task names."""
    definitions = {name: read_definition(TASKS[name]) for name in names}
    report = lm_eval.simple_evaluate(
        client,
        arguments,
        list(definitions.values()),
        num_fewshot=shots,
        bootstrap_iters=2,
        task_manager=TaskManager(include_defaults=False),
    )
    return {name: (report["results"][x["task"]], report["samples"][x["task"]]) for name, x in definitions.items()}


def require_same(ours, theirs):
    for name, (metrics, samples) in theirs.items():
        assert len(samples) == ITEMS
        for record, sample in zip(ours["items"][name], samples, strict=True):
            if name == "wikitext":
                assert record["loglikelihoods"] == pytest.approx(sample["filtered_resps"], abs=1e-3)
                continue
            assert record["requests"] == [list(pair) for pair in sample["arguments"]]
            scores, greedy = zip(*sample["filtered_resps"], strict=True)
            assert record["loglikelihoods"] == pytest.approx(scores, abs=1e-3)
            assert record["greedy"] == list(greedy)
        for metric, value in ours["results"][name].items():
            if metric.startswith("acc") or not metric.endswith("stderr"):
                assert value == pytest.approx(metrics[f"{metric},none"], rel=1e-3), (name, metric)


def require_peer_scores(found, peer, name):
    pairs = [tuple(pair) for record in found["items"][name] for pair in record["requests"]]
    expected = peer.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True)
    scores = [score for record in found["items"][name] for score in record["loglikelihoods"]]
    assert scores == pytest.approx([score for score, _ in expected], abs=1e-3), name


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    """A model for the stock client, which cuts long texts its own way, and for answers that `peer` has no room for."""
    from lm_eval.models.huggingface import HFLM

    folder = str(tmp_path_factory.mktemp("long_context"))
    tiny.save_hf_model(folder, "llama", max_position_embeddings=1024)
    return folder, HFLM(folder, dtype="float32", device="cpu")


@pytest.fixture(autouse=True)
def no_bootstrap_processes(monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")


def test_every_task_scores_as_in_the_harness_at_tp_1_and_2_and_through_a_server(workspace, peer, server, score):
    expected = stock_run(peer, STOCK, 0)
    assert set(GROUPS["mt-nlg"]) - set(expected) == {"hans"}
    for target in ([workspace.model, "--threads", 1], [workspace.model, "--tp", 2], [f"{server.url}/v1/"]):
        found = score(*target, "--tasks", LIKELIHOOD_TASKS, "--data", workspace.data)
        require_same(found, expected)
        require_peer_scores(found, peer, "hans")
        assert 0 < found["tasks"]["race-h"]["truncated"] + found["tasks"]["lambada"]["truncated"] < 2 * ITEMS
    assert found["items"]["hans"][1]["requests"][1][0].endswith(" True or False?\nAnswer:")
    assert all(x["metrics"]["acc"] == (x["choice"] == x["id"] % 2) for x in found["items"]["hans"])


def test_shots_are_the_harness_s_and_the_hub_gives_what_the_files_give(workspace, peer, score):
    names = [name for name in STOCK if name not in OWN_SHOTS and name != "wikitext"]
    flags = [workspace.model, "--threads", 1, "--shots", 1, "--tasks", ",".join(DECODER_TASKS), "--stride", 100]
    from_hub, from_files = score(*flags), score(*flags, "--data", workspace.data)
    require_same(from_hub, stock_run(peer, names, 1))
    assert from_hub["items"] == from_files["items"]
    assert from_hub["tasks"]["piqa"]["data"] == "baber/piqa (validation) on the hub"


def test_the_stock_client_scores_every_task_alike_through_the_server(long_context):
    folder, peer = long_context
    expected = stock_run(peer, STOCK, 0)
    with Server(folder, "--threads", 1) as own:
        arguments = {"base_url": f"{own.url}/v1/completions", "model": "tiny", "tokenizer": folder}
        served = stock_run("local-completions", STOCK, 0, arguments)
    for name in STOCK:
        scores, wanted = (
            [x if name == "wikitext" else x[0] for sample in run[name][1] for x in sample["filtered_resps"]]
            for run in (served, expected)
        )
        assert scores == pytest.approx(wanted, abs=1e-3), name


def test_a_sample_of_the_real_files_scores_as_with_transformers(long_context, score):
    (folder, peer), data = long_context, tiny.shared_data("SOURCES.md").parent
    found = score(folder, "--threads", 1, "--data", data, "--limit", 2)
    for name in GROUPS["mt-nlg"]:
        assert found["tasks"][name]["total"] == TASKS[name].rows
        require_peer_scores(found, peer, name)


@pytest.mark.parametrize("stride", [32, 176])
def test_the_sliding_window_scores_each_token_once_with_all_the_context_it_allows(workspace, score, stride):
    text = gzip.decompress((workspace.data / "wikitext-103/wiki.test.tokens.gz").read_bytes()).decode()
    tokens, loss = torch.tensor(tiny.tokenizer().encode(wikitext_detokenizer({"page": text}))), 0.0
    done = 1
    for start in range(0, len(tokens), stride):
        window = tokens[start : start + workspace.context + 1]
        if done < len(tokens):
            with torch.no_grad():
                losses = torch.nn.functional.cross_entropy(
                    workspace.network(window[None, :-1]).logits[0], window[1:], reduction="none"
                )
            loss, done = loss + losses[done - start - 1 :].sum().item(), start + len(window)
    words = len(text.strip().split(" ")) - 1
    flags = ["--tasks", "wikitext-megatron", "--data", workspace.data, "--stride", stride]
    found = score(workspace.model, "--threads", 1, *flags)
    results, facts = found["results"]["wikitext-megatron"], found["tasks"]["wikitext-megatron"]
    assert results["word_perplexity"] == pytest.approx(math.exp(loss / words), rel=1e-4)
    assert results["token_perplexity"] == pytest.approx(math.exp(loss / (len(tokens) - 1)), rel=1e-4)
    assert [facts[key] for key in ("unit", "window", "stride", "tokens")] == ["word", 176, stride, len(tokens) - 1]


def test_generation_and_greedy_flags_match_transformers(model, peer):
    asked = [(text, {"until": ["zz", "e"], "max_gen_toks": count}) for text, count in (("The if", 12), ("a " * 300, 5))]
    requests = [Instance("generate_until", {}, each, 0) for each in asked]
    assert model.generate_until(requests) == peer.generate_until(requests)

    prompt = tiny.tokenizer().encode("The if")
    best = peer.model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0, len(prompt) :].tolist()
    answers = [best, best[:2], [*best[:2], best[2] ^ 1], [best[0] ^ 1, *best[1:]]]
    assert [x.greedy for x in model.score_tokens([(prompt, x) for x in answers[:3]])] == [True, True, False]
    assert not model.score_tokens([(prompt, answers[3])])[0].greedy


def test_the_harness_s_own_command_takes_the_mtnlg_model(workspace, peer, tmp_path, monkeypatch):
    (tmp_path / "piqa.yaml").write_text(yaml.safe_dump(read_definition(TASKS["piqa"])))
    arguments = ["--model", "mtnlg", "--model_args", f"pretrained={workspace.model},threads=1"]
    arguments += ["--tasks", tmp_path / "piqa.yaml", "--output_path", tmp_path / "out", "--log_samples"]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *map(str, arguments)])
    # Indexing the harness's thousands of other tasks would take longer than all these tests.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("mtnlg_eval.harness", run_name="__main__")
    assert ended.value.code == 0
    (samples,) = (tmp_path / "out").rglob("samples_piqa*")
    scores = [float(x) for line in samples.read_text().splitlines() for x, _ in json.loads(line)["filtered_resps"]]
    expected = [x for sample in stock_run(peer, ["piqa"], 0)["piqa"][1] for x, _ in sample["filtered_resps"]]
    assert scores == pytest.approx(expected, abs=1e-3)
