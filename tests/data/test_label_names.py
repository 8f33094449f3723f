"""Labels and questions as other tools save them: in every form, the clean file's result or the cause."""

import csv
import json
import random
import unicodedata

import datasets
import pytest

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.text.bert_inputs import PairFormat
from mtnlg_data.bert.finetuning import divide
from mtnlg_data.bert.labelled import Example, join, read_labelled
from mtnlg_data.bert.questions import Question, read_questions
from mtnlg_train.config.encoder_tasks import open_examples
from mtnlg_train.config.recipe import Recipe
from support import tiny

CLEAN = [("Good, really", "café au lait"), ("Fine", "café au lait"), ("Nice", "café au lait"), ("Bad", "bar")]
SPELLINGS = [
    lambda name: unicodedata.normalize("NFD", name),
    lambda name: f" {name}\u00a0",
    lambda name: name.replace(" ", "\u00a0 "),
    lambda name: f"\u200b{name}\ufeff",
    lambda name: f"{name}.",
    lambda name: name.replace("c", "\uff43"),
    str.upper,
]
QUESTIONS = [Question('It\'s "x" (or x).', "Which?", ["x", 'It\'s "x" ('], 13), Question("y 7", "How many?", ["7"], 2)]


def table(path, rows, above="", encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(above)
        csv.writer(file, **dialect).writerows([("text", "label"), *rows])
    return path


def labelled(tmp_path, *labels, **options):
    return read_labelled(table(tmp_path / "a.csv", [("some text", label) for label in labels]), **options)


def examples(data, version_1=False, task="classify", **keys):
    recipe = Recipe.model_validate({"model": "m", "task": task, "data": [{"path": str(data)}], "steps": 1} | keys)
    config = ModelConfig(family="bert", layers=1, hidden=8, heads=2, context=32, vocab=400)
    return open_examples(recipe, config, PairFormat(tiny.bert_tokenizer(), 32), None, version_1)


@pytest.mark.parametrize("seed", range(40))
def test_every_ordinary_way_of_saving_gives_the_clean_files_labels(tmp_path, seed):
    choose = random.Random(seed).choice
    delimiter, end = choose(",;\t"), choose(["\n", "\r\n", "\r"])
    above = choose(["", f"sep={delimiter}{end}", f"Reviews of 2024{end}{end}", f"Reviews{delimiter}{end}"])
    rows = [CLEAN[0], (CLEAN[1][0], choose(SPELLINGS)(CLEAN[1][1])), *CLEAN[2:]]
    dialect = {"delimiter": delimiter, "lineterminator": end, "quoting": choose([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
    found = read_labelled(table(tmp_path / "a.csv", rows, above, choose(["utf-8", "utf-8-sig", "utf-16"]), **dialect))
    assert [example.text for example in found.examples] == [text for text, _ in CLEAN]
    assert (found.labels, found.targets(found.labels)) == (("bar", "café au lait"), [1, 1, 1, 0])


@pytest.mark.parametrize(
    ("given", "labels", "targets"),
    [
        (["1", "1.0", " 1 ", "+1", "01", "\u22121", "-1.00"], ("-1", "1"), [1, 1, 1, 1, 1, 0, 0]),
        (["true", "TRUE", "true", "false"], ("false", "true"), [1, 1, 1, 0]),
        (["a", "A"], ("A", "a"), [1, 0]),
        (["+", "-"], ("+", "-"), [0, 1]),
        (["None", "#tag!", "Mild"], ("#tag!", "Mild", "None"), [2, 0, 1]),
    ],
)
def test_spellings_of_one_class_are_one_and_others_stay_apart(tmp_path, given, labels, targets):
    found = labelled(tmp_path, *given)
    assert (found.labels, found.targets(labels)) == (labels, targets)


@pytest.mark.parametrize(
    "marker", ["#N/A", "#REF!", "#DIV/0!", "#NV", "#WERT!", "NA", "N/A", "nan", "NULL", "\\N", "-"]
)
@pytest.mark.parametrize("others", [("positive", "negative"), ("0", "1"), ("0.5", "2")])
def test_a_missing_value_is_refused_with_its_line(tmp_path, marker, others):
    with pytest.raises(MtnlgError, match=r"a\.csv, line 4: the label .* marks a missing value"):
        labelled(tmp_path, *others, marker, marker)


def test_parquet_has_the_classes_that_datasets_gives_it(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "NA", "neg"]))
    saved = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [2, 0, -1]}, features)
    saved.select([0, 1]).to_parquet(tmp_path / "a.parquet")
    found = read_labelled(tmp_path / "a.parquet")
    assert (found.labels, found.examples) == (("pos", "NA", "neg"), [("a", None, "neg"), ("b", None, "pos")])
    for model in (found.labels, ("0", "1", "2"), ("LABEL_0", "LABEL_1", "LABEL_2"), ("score",)):
        assert found.targets(model) == [2, 0]
    assert found.targets(("NEG", "POS")) == [0, 1]
    with pytest.raises(MtnlgError, match="has the label 'pos'"):
        found.targets(("neg", "other", "good"))  # By number, the first would be another class.
    both = join([labelled(tmp_path, "1"), found], "both")
    assert both.targets(both.labels) == [1, 2, 0]

    saved.to_parquet(tmp_path / "test.parquet")
    with pytest.raises(MtnlgError, match="row 3: the label -1 marks an example that has no label"):
        read_labelled(tmp_path / "test.parquet")
    saved.select([0, 1]).to_pandas().to_parquet(tmp_path / "plain.parquet")
    assert read_labelled(tmp_path / "plain.parquet").labels == ("0", "2")


@pytest.mark.parametrize("form", ["json", "array", "parquet", "csv"])
def test_squad_as_datasets_saves_it(tmp_path, form):
    rows = [
        {"context": x.context, "question": x.question, "answers": {"text": x.answers, "answer_start": [x.start]}}
        for x in QUESTIONS
    ]
    saved, path = datasets.Dataset.from_list(rows), tmp_path / f"a.{form}"
    saved.to_json(path, lines=False) if form == "array" else getattr(saved, f"to_{form}")(path)
    assert read_questions(path) == QUESTIONS
    source, _ = examples(path, task="span", validation_data=str(tmp_path / "a.*"))
    assert (source.training_windows, source.validation_examples) == (2, 2)


def test_a_folder_is_its_files_without_those_of_validation(tmp_path):
    table(tmp_path / "1.csv", CLEAN)
    (tmp_path / "2.json").write_text(json.dumps([{"id": 7, "text": "Poor", "label": "bar"}]))
    table(tmp_path / "dev.tsv", CLEAN[:3], delimiter="\t")
    source, labels = examples(tmp_path, validation_data=str(tmp_path / "dev*"))
    assert (source.training_windows, source.validation_examples, labels) == (5, 3, ("bar", "café au lait"))
    assert "(not read: 'id'); 2 labels: 'bar' (2), 'café au lait' (3)" in source.summary


def test_a_folder_with_splits_is_not_trained_on_its_test_split(tmp_path):
    for split, count in {"train": 4, "dev": 3, "test": 2}.items():
        table(tmp_path / f"{split}.csv", CLEAN[:count])
    source, _ = examples(tmp_path, validation_data=str(tmp_path))
    assert (source.training_windows, source.validation_examples) == (4, 3)


def test_appended_examples_are_not_the_hold_out():
    _, held_out = divide(list(range(1000)), None, 0.008, None)
    assert len(held_out) == 8 and min(held_out) < 500 < max(held_out) and sum(x >= 992 for x in held_out) <= 1


def test_a_run_of_version_1_keeps_its_examples_label_ids_and_hold_out(tmp_path):
    """The expected values are those that the release gave."""
    path = tmp_path / "a.csv"
    path.write_text("label,text\n" + 'café, "a, b"\ncafe\u0301,c\n#N/A,d\nCafé,e\n' * 5, encoding="utf-8")
    assert read_labelled(path, version_1=True).examples[0] == Example("a, b", None, "café")
    source, labels = examples(path, version_1=True, validation_fraction=0.2)
    assert labels == ("#N/A", "Café", "cafe\u0301", "café")
    assert [source.sample(16 + index, 0).target for index in range(4)] == [(1,), (2,), (1,), (3,)]
    assert source.identity == "8ffce8a0a7d0c28954cf44ce37c8f878"
