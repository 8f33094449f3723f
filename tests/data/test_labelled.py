"""Labelled files as they are published and saved, and the metrics beside scikit-learn and SciPy."""

import csv
import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from mtnlg.errors import MtnlgError
from mtnlg_data.bert.labelled import Columns, Example, read_labelled
from mtnlg_data.bert.metrics import label_metrics
from mtnlg_data.bert.questions import read_questions
from support.tiny import shared_data

ROWS = [('She said "no", twice.', "naïve\u2028one", "spam"), ("two\nlines;\there", '"Quoted"', "ham")]


def written(tmp_path, content, name="data.tsv"):
    (tmp_path / name).write_bytes(content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("file", "count", "labels", "paired"),
    [
        ("MRPC/train.tsv", 3668, ("0", "1"), True),
        ("MRPC/dev.tsv", 408, ("0", "1"), True),
        ("RTE/train.tsv", 2490, ("entailment", "not_entailment"), True),
        ("SST-2/train.tsv.gz", 67349, ("0", "1"), False),
    ],
)
def test_glue_is_read_whole_despite_its_stray_quotes(file, count, labels, paired):
    found = read_labelled(shared_data(f"glue/{file}"))
    assert (len(found.examples), found.labels) == (count, labels)
    assert {example.pair is not None for example in found.examples} == {paired}


@pytest.mark.parametrize(
    ("content", "expected", "labels"),
    [
        ("gj04\t1\t\tIt works.\ngj04\t0\t*\tWorks it.\n", ("It works.", None, "1"), ("0", "1")),
        ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n7\t1\t2\ta\tb\t0\n", ("a", "b", "0"), ("0",)),
        ("index\tquestion\tsentence\tlabel\n0\tq\ts\tentailment\n", ("q", "s", "entailment"), ("entailment",)),
        ("sentence1\tsentence2\tlabel1\tgold_label\na\tb\tx\tneutral\n", ("a", "b", "neutral"), ("neutral",)),
        ("genre\tsentence1\tsentence2\tscore\ng\ta\tb\t5.000\ng\tc\td\t3.800\n", ("a", "b", "5"), ("score",)),
        ("Text, Label,\n\nfine, 10.0,\n,,\nbad, 9,", ("fine", None, "10"), ("9", "10")),
        ("text,label\na,1\n\ufefftext,label\nb,0\n", ("a", None, "1"), ("0", "1")),
        ("text,label\na,\uff11\nb,1\nc,other\n", ("a", None, "1"), ("1", "other")),
    ],
    ids=["cola", "qqp", "qnli", "mnli", "sts-b", "typed", "joined", "full-width"],
)
def test_the_usual_columns_are_found(tmp_path, content, expected, labels):
    found = read_labelled(written(tmp_path, content))
    assert (found.examples[0], found.labels) == (expected, labels)
    assert (found.metric == "matthews") == content.startswith("gj04")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ["\t", ",", ";", None])
def test_every_form_gives_the_same_examples(tmp_path, delimiter, encoding):
    path, header = tmp_path / "data", ["body", "reply", "kind"]
    with path.open("w", encoding=encoding, newline="") as file:
        if delimiter:
            csv.writer(file, delimiter=delimiter).writerows([header, [], *ROWS])
        else:
            file.write("\r\n\r\n".join(json.dumps(dict(zip(header, x, strict=True)), ensure_ascii=False) for x in ROWS))
    assert read_labelled(path, Columns(*header)).examples == [Example(*row) for row in ROWS]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", "no examples"),
        ("text,label\n", "no examples"),
        ("review,stars\nfine,4\n", "'review', 'stars'"),
        ("text,text,label\na,b,1\n", "two columns called 'text'"),
        ("text;score\na;3,5\nb;4\n", "line 2: the label '3,5'"),
        ("text,score\na,3.5\nb,about 4\n", "line 3: the label 'about 4'"),
        ("text,label\na,1\nb,0\nc,#N/A\n", "line 4: the label '#N/A'"),
        ('{"text": "a", "label": 1}\n{"text": "b", "label": NaN}', "line 2: the label 'NaN'"),
        ('{"text": "a", "label": 1}\n{"text": "b", "pair": "c", "label": 0}', "line 1: it has no 'pair'"),
        ("text,label\nfine,1\none, two,0\n", "line 3: 3 cells"),
        ('text,label\nfine,1\n"open,0\nmore,1\n', "line 3: a quote"),
        ("text\tlabel\nfine\t1\nnone\t\n", "line 3: 'label'"),
        ('{"text": "a", "label": 1}\n{"text": "b", "label": null}', "line 2: 'label'"),
        ('{"text": "a", "label": 1}\n{"label": 0}', "line 2: it has no 'text'"),
        ('[\n{"text": "a", "label": 1},\n{"text": "b"}\n]', "line 3: it has no 'label'"),
        ("text;score\na;3,5\nb;1.250,25\nc;1 250,5\n", "line 2: the label '3,5'"),
        ("text,label\na,1\nb,0\nc,1\nTotal,2\n\n", "line 5: this is a spreadsheet's total"),
        ("text,label\na,spam\nb,ham\nGrand Total,2\n", "line 4: this is a spreadsheet's total"),
        ("text,score\na,3.33\nb,0.5\nSUM,3.8\n", "line 4: this is a spreadsheet's total"),
        pytest.param('{"text":' + "[" * 100_000, "line 1: the JSON is nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_names_the_line_and_cause(tmp_path, content, named):
    with pytest.raises(MtnlgError, match=named):
        read_labelled(written(tmp_path, content))


@pytest.mark.parametrize("content", ["total,1", "a,1\nb,0\ntotal,1", "a,1\nb,2\ntotal,5", "a,1\nb,2\nc,3"])
def test_a_last_row_that_only_resembles_a_total_is_an_example(tmp_path, content):
    assert len(read_labelled(written(tmp_path, f"text,label\n{content}")).examples) == len(content.splitlines())


def test_labels_meet_a_models_by_name_and_only_then_by_number(tmp_path):
    numbered = read_labelled(written(tmp_path, "text,label\na,1\nb,0\n"))
    assert numbered.targets(["NEGATIVE", "POSITIVE"]) == [1, 0]
    assert numbered.targets(["1", "0"]) == [0, 1]
    assert numbered.targets(["score"]) == [1.0, 0.0]
    with pytest.raises(MtnlgError, match="has the label '0'"):
        numbered.targets(["1", "2"])
    named = read_labelled(written(tmp_path, "text,label\na,positive\nb,negative\n"))
    assert named.targets(["NEGATIVE", "POSITIVE"]) == [1, 0]
    with pytest.raises(MtnlgError, match="'LABEL_0', 'LABEL_1'"):
        named.targets(["LABEL_0", "LABEL_1"])


def test_squad_answers_lie_where_the_file_says():
    questions = read_questions(shared_data("squad/train-v1.1-part.json.gz"))
    assert len(questions) == 3807
    assert all(x.context.startswith(x.answers[0], x.start) for x in questions)


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ([], "has no questions"),
        ([{"question": " ", "answers": [{"text": "a"}]}], "paragraph 1: 'question' should be a text"),
        ([{"question": "Why?", "answers": []}], r"'Why\?' has no answer"),
        ([{"question": "Why?", "answers": [{"text": "a", "answer_start": np.inf}]}], "paragraph 1: .* infinity"),
    ],
)
def test_a_bad_file_of_questions_names_the_place_and_cause(tmp_path, asked, named):
    content = json.dumps({"data": [{"paragraphs": [{"context": "a", "qas": asked}]}]})
    with pytest.raises(MtnlgError, match=named):
        read_questions(written(tmp_path, content))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("labels", [1, 2, 4])
def test_metrics_are_those_of_scikit_learn_and_scipy(labels, seed):
    random = np.random.default_rng(seed)
    wanted = random.integers(0, labels if labels > 1 else 6, 60)
    given = np.where(random.random(60) < 0.6, wanted, random.permutation(wanted))
    if labels == 1:
        expected = {"pearson": stats.pearsonr(given, wanted)[0], "spearman": stats.spearmanr(given, wanted)[0]}
    else:
        name, average = ("f1", "binary") if labels == 2 else ("macro_f1", "macro")
        expected = {
            "acc": metrics.accuracy_score(wanted, given),
            name: metrics.f1_score(wanted, given, average=average),
            "matthews": metrics.matthews_corrcoef(wanted, given),
        }
    assert label_metrics(given, wanted, labels) == pytest.approx(expected)
