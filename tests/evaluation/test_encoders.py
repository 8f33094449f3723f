"""GLUE, SQuAD and users' labelled files on tiny BERT models, beside transformers."""

import json

import pytest
import torch
import transformers
from sklearn import metrics

from evaluation.sets import json_lines
from support import tiny
from support.servers import Server

NAMES = ["entailment", "not_entailment"]
WORDS = tiny.TEXT.replace('"', "").split()
PAIRS = [(" ".join(WORDS[9 * at : 10 * at + 3]), " ".join(WORDS[500 + 7 * at :][:4])) for at in range(12)]
TARGETS = [at % 3 % 2 for at in range(len(PAIRS))]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its labels are in the other order than GLUE's, and its bias makes it choose both."""
    folder = tmp_path_factory.mktemp("classifier")
    model = tiny.save_hf_bert(folder, "ForSequenceClassification", id2label={0: "NOT_ENTAILMENT", 1: "ENTAILMENT"})
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(*map(list, zip(*PAIRS, strict=True)), padding=True)
    with torch.no_grad():
        model.classifier.bias -= model(**encoded.convert_to_tensors("pt")).logits.mean(0)
        model.save_pretrained(folder)
        return folder, model(**encoded).logits


@pytest.mark.slow
def test_glue_files_the_hub_a_csv_and_a_server_give_transformers_labels(classifier, score, workspace, tmp_path):
    folder, logits = classifier
    rows = [(*pair, target) for pair, target in zip(PAIRS, TARGETS, strict=True)]
    (tmp_path / "glue/RTE").mkdir(parents=True)
    (tmp_path / "glue/RTE/dev.tsv").write_text(
        "sentence1\tsentence2\tlabel\n" + "".join(f"{a}\t{b}\t{NAMES[label]}\n" for a, b, label in rows)
    )
    (tmp_path / "own.csv").write_text("text,pair,label\n" + "".join(f'"{a}","{b}",{NAMES[x]}\n' for a, b, x in rows))
    hub = workspace.path / "hub/nyu-mll/glue"
    hub.mkdir(parents=True)
    (hub / "dev.jsonl").write_text(json_lines([{"sentence1": a, "sentence2": b, "label": x} for a, b, x in rows]))
    configs = [{"config_name": "rte", "data_files": [{"split": "validation", "path": "dev.jsonl"}]}]
    (hub / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    found = score(folder, "--threads", 1, "--tasks", f"rte,{tmp_path / 'own.csv'}", "--data", tmp_path)
    with Server(folder) as server:
        served = score(server.url, "--tasks", "rte")
    chosen, wanted = logits.argmax(1).tolist(), [1 - target for target in TARGETS]
    assert len(set(chosen)) == 2
    for results, task in ((found, "rte"), (found, "own.csv"), (served, "rte")):
        ours = torch.tensor([item["logits"] for item in results["items"][task]])
        torch.testing.assert_close(ours, logits, atol=1e-4, rtol=0)
        assert results["results"][task]["acc"] == pytest.approx(metrics.accuracy_score(wanted, chosen))
        assert results["results"][task]["f1"] == pytest.approx(metrics.f1_score(wanted, chosen))


def test_a_span_model_answers_a_file_in_squads_form(score, command, tmp_path):
    tiny.save_hf_bert(tmp_path / "model", "ForQuestionAnswering")
    asked = [{"question": "Which?", "answers": [{"text": text, "answer_start": 0}]} for text in ("x", "y")]
    (tmp_path / "own.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": "x", "qas": asked}]}]}, indent=1)
    )
    found = score(tmp_path / "model", "--threads", 1, "--tasks", tmp_path / "own.json")
    assert [(item["answer"], item["start"], item["end"]) for item in found["items"]["own.json"]] == [("x", 0, 1)] * 2
    assert found["results"]["own.json"]["f1"] == 0.5
    assert "no --shots" in command(tmp_path / "model", "--tasks", tmp_path / "own.json", "--shots", 1, status=1).err


def test_the_models_labels_decide_the_metrics_of_a_users_file(score, tmp_path):
    (tmp_path / "own.csv").write_text("text,label\na,0\nb c,1\nd,1\n")
    for labels, expected in ((1, ["pearson", "spearman"]), (3, ["acc", "macro_f1"])):
        tiny.save_hf_bert(tmp_path / str(labels), "ForSequenceClassification", num_labels=labels)
        found = score(tmp_path / str(labels), "--threads", 1, "--tasks", tmp_path / "own.csv")
        assert found["tasks"]["own.csv"]["metrics"] == expected
        assert found["results"]["own.csv"].keys() >= set(expected)


def test_a_task_that_the_model_cannot_do_says_why(classifier, command, workspace, tmp_path):
    (tmp_path / "own.tsv").write_text("text\tlabel\nfine\tham\nbuy\tspam\n")
    for model, task, reason in [
        (classifier[0], "piqa", "writes no text"),
        (classifier[0], tmp_path / "own.tsv", "has the label 'ham'"),
        (workspace.model, tmp_path / "own.tsv", "no classifier"),
    ]:
        assert reason in command(model, "--threads", 1, "--tasks", task, "--data", workspace.data, status=1).err
