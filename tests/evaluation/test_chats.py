"""Users' files of chats beside transformers, and their other files in each format."""

import json
import math

import datasets
import pytest
import torch
import transformers

from evaluation.sets import json_lines
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.conversations import open_reader
from mtnlg_data.gpt_dataset import ExampleSource
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_data.tokenizing import write_dataset
from mtnlg_eval.tasks.catalog import find_tasks
from mtnlg_eval.tasks.chats import _compare
from mtnlg_eval.tasks.data import load_data
from support.chat_models import CHATML, END, save_chat_model
from support.servers import Server

REPLY = "The name is bound."
CHATS = [
    [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    for texts in (["Why?", REPLY], ["Who?", "Nobody", "Sure?", "Yes, quite."])
]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), context=160)


def rows_of(path):
    ((task, data),) = load_data(find_tasks([str(path)]), None, 0)
    return task.kind, data.rows


@pytest.mark.slow
@torch.no_grad()
def test_the_loss_and_greedy_replies_are_transformers_locally_and_by_url(chat_model, score, command, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    losses, greedy = [], []
    for chat in CHATS:
        for index in range(1, len(chat), 2):
            prompt = tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True)["input_ids"]
            ids = torch.tensor([[*prompt, *tokenizer.encode(chat[index]["content"], add_special_tokens=False), END]])
            logits = network(ids).logits[0, len(prompt) - 1 : -1]
            losses += torch.nn.functional.cross_entropy(logits, ids[0, len(prompt) :], reduction="none").tolist()
            written = network.generate(ids[:, : len(prompt)], do_sample=False, max_new_tokens=64, eos_token_id=END)
            greedy.append(tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True).strip())
    loss, path = sum(losses) / len(losses), tmp_path / "chats.jsonl"
    path.write_text(json_lines([{"messages": chat} for chat in CHATS]))

    # The trainer's validation loss is the mean over the tokens that its samples score.
    write_dataset(open_reader([path]), Tokenizer.load(chat_model), tmp_path / "data")
    source, trained = ExampleSource(IndexedDataset(tmp_path / "data"), 159, 0, True, False, None, False), []
    for tokens, scored, _ in map(source.sample, range(2)):
        ids = torch.tensor(tokens)
        trained += torch.nn.functional.cross_entropy(network(ids[None, :-1]).logits[0], ids[1:], reduction="none")[
            scored[1:]
        ].tolist()
    assert sorted(trained) == pytest.approx(sorted(losses), abs=1e-4)

    other = save_chat_model(tmp_path / "other", CHATML.replace("<|im_end|>\\n", "<|im_end|>\\n\\n"))
    with Server(chat_model, "--dtype", "fp32") as server:
        assert "with --tokenizer" in command(server.url, "--tasks", path, status=1).err
        assert "or chat template" in command(server.url, "--tasks", path, "--tokenizer", other, status=1).err
        served = score(server.url, "--tasks", path, "--tokenizer", chat_model)
    for found in (served, score(chat_model, "--threads=1", "--dtype=fp32", "--tasks", path)):
        results = found["results"]["chats.jsonl"]
        assert (results["loss"], results["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-4)
        assert (found["tasks"]["chats.jsonl"]["tokens"], results["exact_match"]) == (len(losses), 0)
        assert [answer for item in found["items"]["chats.jsonl"] for answer in item["answer"]] == greedy
    assert f"| {loss:.4f} ±" in " ".join(command("--compare", tmp_path / "results.json").out.split())


@pytest.mark.parametrize(
    ("answer", "expected", "scores"),
    [
        ("The Eiffel Tower.", "Eiffel tower", (1, 1, 0)),
        ("in Paris", "Paris", (0, 2 / 3, 0)),
        ("<think>Hm.</think> Paris", "<think>Easy.</think>\n\nParis", (1, 1, 1)),
        ("café", "cafe\u0301", (1, 1, 0)),
        ("A", "A", (1, 1, 1)),
        ("", "A", (0, 0, 0)),
    ],
)
def test_a_reply_is_compared_without_its_reasoning(answer, expected, scores):
    assert tuple(_compare(answer, expected).values()) == pytest.approx(scores)


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Café, or", "choices": ["it's", "thé"], "answer": index} for index in (1, 0)],
        [{"prompt": "Pick", "choices": ["a, b", "c"], "answer": text} for text in ("a, b", "c")],
        [{"question": "Why?", "answers": ["so", "é"]}, {"question": "Who?", "answers": ["I"]}],
        [{"context": "So, é.", "question": "Why?", "answer": text} for text in ("So", "é")],
        [{"text": "Good; fine", "label": "café"}, {"text": "Bad", "label": "bar"}],
    ],
    ids=["index", "choice", "questions", "contexts", "labels"],
)
def test_every_format_a_folder_and_a_glob_give_the_same_rows(tmp_path, rows):
    (tmp_path / "clean.jsonl").write_text(json_lines(rows))
    (tmp_path / "array.json").write_text(json.dumps(rows, indent=2), encoding="utf-8-sig")
    saved = datasets.Dataset.from_list(rows)
    saved.to_parquet(tmp_path / "rows.parquet")
    saved.to_csv(tmp_path / "numpy.csv")
    saved.to_csv(tmp_path / "tabs.tsv", sep="\t", lineterminator="\r\n")
    titled = "Exported today\n\n" + saved.with_format(None).to_pandas().to_csv(sep=";")
    (tmp_path / "titled.csv").write_text(titled, encoding="utf-16")
    (tmp_path / "parts").mkdir()
    for index, row in enumerate(rows):
        (tmp_path / "parts" / f"{index}.jsonl").write_text(json_lines([row]))
    expected = rows_of(tmp_path / "clean.jsonl")
    assert len(expected[1]) == 2
    for path in (*tmp_path.iterdir(), tmp_path / "parts/*.jsonl"):
        assert rows_of(path) == expected, path


def test_each_form_of_a_chat_is_the_same_task(command, tmp_path):
    forms = {
        "openai.jsonl": {"messages": CHATS[0]},
        "sharegpt.json": {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": REPLY}]},
        "alpaca.parquet": {"instruction": "Why?", "input": "", "output": REPLY},
        "pairs.csv": {"prompt": "Why?", "completion": REPLY},
    }
    for name, row in forms.items():
        getattr(datasets.Dataset.from_list([row]), f"to_{name.split('.')[1].removesuffix('l')}")(tmp_path / name)
        kind, (found,) = rows_of(tmp_path / name)
        assert (kind, found["chat"].messages) == ("chats:ChatEvaluator", CHATS[0])
    (tmp_path / "asked.jsonl").write_text(json_lines([{"question": "Why?", "answer": REPLY}]))
    assert rows_of(tmp_path / "asked.jsonl")[0] == "generative:AnswerEvaluator"
    assert rows_of(f"chat:{tmp_path}/asked.jsonl")[1] == [found]
    (tmp_path / "kto.jsonl").write_text(json_lines([forms["pairs.csv"] | {"label": False}]))
    assert "preference" in command("--check", "--tasks", tmp_path / "kto.jsonl", status=1).err
