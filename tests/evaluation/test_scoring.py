"""Which tokens are scored, how much is computed, and that a result does not depend on how it was batched."""

import contextlib
import json
import re

import pytest
import torch

from evaluation.sets import json_lines
from mtnlg.errors import MtnlgError
from mtnlg_data.bert.metrics import squad_metrics
from mtnlg_eval.evaluation import build_evaluator
from mtnlg_eval.model import MtnlgLM
from mtnlg_eval.remote import RemoteEngine
from mtnlg_eval.statistics import ratio_stderr
from mtnlg_eval.tasks.base import Data, Options
from mtnlg_eval.tasks.catalog import TASKS, find_tasks
from mtnlg_eval.tasks.data import load_data
from mtnlg_serve.backends.cpu.backend import CpuBackend
from support import tiny

encode = tiny.tokenizer().encode


def plain_logprob(workspace, context, answer):
    tokens = torch.tensor([*context, *answer][-workspace.context - 1 :])
    with torch.no_grad():
        logprobs = workspace.network(tokens[None, :-1]).logits[0].log_softmax(-1)
    return logprobs.gather(1, tokens[1:, None])[-len(answer) :].sum().item()


def test_all_of_an_answer_is_scored_and_nothing_else(workspace, model):
    assert len(encode("of the")) <= len(encode("of th"))  # One token straddles this context and its answer.
    start, long = [tiny.tokenizer().eos_id], "of the name " * 90
    cases = {
        ("of th", "e"): (encode("of th"), encode("e")),
        ("of ", "the name"): (encode("of"), encode(" the name")),
        ("", "The name"): (start, encode("The name")),
        (" \n", "a"): (start, encode(" \na")),
        (long, "is it"): (encode(long.rstrip()), encode(" is it")),
    }
    for (context, answer), score in zip(cases.values(), model.score_pairs(list(cases)), strict=True):
        assert score.logprob == pytest.approx(plain_logprob(workspace, context, answer), abs=1e-4)
        assert score.tokens == len(answer)
        assert score.truncated == max(0, len(context) + len(answer) - 1 - workspace.context)
    assert score.truncated > 0


def test_an_answer_longer_than_the_context_is_scored_in_windows(workspace, model):
    context, answer = encode("It is"), encode(" of the name" * 99)[:250]
    first, rest = answer[: workspace.context], answer[workspace.context :]
    (score,) = model.score_tokens([(context, answer)])
    expected = plain_logprob(workspace, context, first) + plain_logprob(workspace, context + first, rest)
    assert 0 < len(rest) < workspace.context
    assert (score.logprob, score.tokens) == (pytest.approx(expected, abs=1e-3), len(answer))


def test_a_context_and_what_its_choices_begin_with_are_computed_once(model, monkeypatch):
    steps, forward = [], CpuBackend.forward
    monkeypatch.setattr(CpuBackend, "forward", lambda self, *step: steps.append(step[0]) or forward(self, *step))
    context, shared = list(range(100, 200)), list(range(10, 30))
    model.score_tokens([(context, [*shared, first, 7, 8]) for first in range(4)])
    # Each choice goes on from the last shared token, and its own last token is only predicted.
    assert sum(len(step.tokens) for step in steps) == 100 + 19 + 4 * 3
    assert sum(len(step.logits_indices) for step in steps) == 20 + 4 * 3


def test_a_score_does_not_depend_on_batches_or_on_an_earlier_run(workspace, model):
    documents = [tiny.TEXT[1000 * n :][: 70 * n + 5] for n in range(11)]
    together = model.score_documents(documents)
    assert [score.tokens for score in together] == [len(encode(text)) for text in documents]
    with contextlib.closing(MtnlgLM(workspace.model, threads=1, step_tokens=23, prefix_cache=False)) as other:
        for engine, size in ((model, 11), (model, 1), (other, 4)):
            again = [x for at in range(0, 11, size) for x in engine.score_documents(documents[at : at + size])]
            assert [x.logprob for x in again] == pytest.approx([x.logprob for x in together], abs=1e-4)


def test_more_choices_than_a_request_holds(workspace, model):
    scores = model.score_tokens([([5], [token]) for token in range(301)])
    assert torch.tensor([score.logprob for score in scores]).exp().sum().item() == pytest.approx(1, abs=1e-4)
    assert sum(score.greedy for score in scores) == 1


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"context": [1] * 176, "choices": [[1, 2]]}, "read 177 tokens"),
        ({"context": [1], "choices": [[2], [301]]}, "no token 301"),
        ({"context": [1], "choices": [[]]}, "choices"),
    ],
)
def test_the_engine_refuses_a_question_that_it_cannot_score(model, question, message):
    with pytest.raises(MtnlgError, match=message):
        model.engine.run_task("likelihoods", [{"questions": [question]}])


def test_an_item_is_never_its_own_shot(workspace, command, tmp_path, monkeypatch):
    rows = [{"prompt": f"p{n}", "choices": ["a", "b"], "answer": "b"} for n in (0, 1, 2, 3, 3)]
    (tmp_path / "choices.jsonl").write_text(json_lines(rows))
    (tmp_path / "questions.jsonl").write_text(json_lines({"question": f"q{n}", "answer": n} for n in (0, 1, 2, 3, 3)))
    prompts, complete = [], MtnlgLM.complete
    monkeypatch.setattr(MtnlgLM, "complete", lambda self, asked: prompts.extend(asked) or complete(self, asked))
    tasks = f"lambada,race-h,{tmp_path}/choices.jsonl,{tmp_path}/questions.jsonl"
    command(
        workspace.model,
        "--threads=1",
        "--tasks",
        tasks,
        "--shots=3",
        "--data",
        workspace.data,
        "--out",
        tmp_path / "out",
    )
    items = json.loads((tmp_path / "out").read_text())["items"]
    contexts = [record["requests"][0][0] for record in items["choices.jsonl"]] + [text for text, _ in prompts]
    assert len(contexts) == 10
    for *shots, own in (context.split("\n\n") for context in contexts):
        assert len(shots) == 3
        assert not any(shot.startswith(own) for shot in shots)
    for record in items["lambada"] + items["race-h"]:
        context = record["requests"][0][0]
        assert context.count("\n\n".join(context.split("\n\n")[-2:])) == 1


def requests(model, task, data, **options):
    return {item.id: item.request for item in build_evaluator(task, data, Options(**options), model).items}


def test_an_item_is_not_its_own_shot_from_the_training_split_or_in_another_order(model):
    rows = [{"premise": f"p{n}", "hypothesis": "h", "label": 0} for n in range(4)]
    asked = requests(model, TASKS["anli-r2"], Data(rows=rows, shots=rows, source=""), shots=3)
    assert [sorted(re.findall("p[0-9]", pairs[0][0])) for pairs in asked.values()] == [["p0", "p1", "p2", "p3"]] * 4

    rows = [{"goal": f"p{n}", "sol1": "a", "sol2": "b", "label": 0} for n in range(3)]
    rows.append(rows[0] | {"sol1": "b", "sol2": "a", "label": 1})
    assert requests(model, TASKS["piqa"], Data(rows=rows, source=""), shots=2)[0][0][0].count("p0") == 1
    with pytest.raises(MtnlgError, match="smaller --shots"):
        requests(model, TASKS["piqa"], Data(rows=rows, source=""), shots=3)

    rows = [{"context": "c", "question": f"q{n % 3}", "answers": {"text": [f"a{n}"]}} for n in range(6)]
    for request in requests(model, TASKS["squad"], Data(rows=rows, source=""), shots=4).values():
        assert len({each["answer"] for each in request["examples"] if each["question"] != request["question"]}) == 4


def test_an_item_in_a_sample_has_the_shots_of_a_whole_run(workspace, model):
    for task, data in load_data([TASKS["piqa"], TASKS["lambada"], TASKS["squad"]], workspace.data, 2):
        assert requests(model, task, data, shots=2, limit=2).items() <= requests(model, task, data, shots=2).items()


def test_spaces_around_a_user_s_choice_count_once(model, tmp_path):
    (tmp_path / "own.jsonl").write_text(json_lines([{"prompt": "into a ", "choices": [" mug", "cup"], "answer": 0}]))
    (loaded,) = load_data(find_tasks([str(tmp_path / "own.jsonl")]), None, 0)
    assert requests(model, *loaded) == {0: [("into a", " mug"), ("into a", " cup")]}


def test_servers_that_agree_on_a_whole_sentence_are_still_told_apart(monkeypatch):
    def identity(logprobs):
        def reply(self, route, body=None):
            if route == "likelihoods":
                return {"logprobs": [[sum(logprobs[x] for x in each) for each in body["questions"][0]["choices"]]]}
            return {"data": [{"id": "run", "max_model_len": 99, "tasks": ["completions"]}], "token_ids": [[0, 1, 2, 3]]}

        monkeypatch.setattr(RemoteEngine, "_call", reply)
        return RemoteEngine("unused").identity

    assert identity([0, -1, -2, -3]) == identity([0, -1, -2, -3]) != identity([0, -2, -1, -3])


def test_squad_s_metrics_are_the_harness_s():
    from lm_eval.tasks.mlqa.utils import exact_match_score, f1_score  # SQuAD's, for English.

    answers = ["The Denver Broncos!", "denver  broncos", "Broncos of Denver, Denver", "", "an", "3,000 m", "théâtre"]
    for answer in answers:
        for expected in ([each, "Santa Clara"] for each in answers):
            assert squad_metrics(answer, expected) == {
                "exact_match": max(exact_match_score(answer, each, "en") for each in expected),
                "f1": pytest.approx(max(f1_score(answer, each, "en") for each in expected)),
            }


def test_a_ratio_s_standard_error_is_its_spread_over_resamples():
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(1, 50, (200,), generator=generator).double()
    pairs = torch.stack([weights * (3 + torch.randn(200, generator=generator)), weights], 1)
    sums = pairs[torch.randint(200, (4000, 200), generator=generator)].sum(1)
    assert ratio_stderr(pairs.tolist()) == pytest.approx((sums[:, 0] / sums[:, 1]).std().item(), rel=0.05)
