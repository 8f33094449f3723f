"""Token classification's files, its samples and its scores."""

import csv
import io
import json

import datasets
import numpy as np
import pytest

from mtnlg.errors import MtnlgError
from mtnlg.text.bert_inputs import PairFormat
from mtnlg_data.bert.labelled import Columns
from mtnlg_data.bert.sample import NO_TAG
from mtnlg_data.bert.tagged import entities_of, has_prefixes, read_tagged
from mtnlg_data.bert.tagging import TagSource, tag_labels
from support import tiny

WORDS = [["#", "Ada", "King", '"', "met", "Bob", "Eve", "in", "Oslo"], ["No", "one"]]
IOB2 = [["O", "B-PER", "I-PER", "O", "O", "B-PER", "B-PER", "O", "B-LOC"], ["O", "O"]]
IOB1 = [["O", "I-PER", "I-PER", "O", "O", "I-PER", "B-PER", "O", "I-LOC"], ["O", "O"]]
BIOES = [["O", "B-PER", "E-PER", "O", "O", "S-PER", "S-PER", "O", "S-LOC"], ["O", "O"]]
NAMES = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC"]  # CoNLL-2003's, on the hub.
NUMBERS = [list(map(NAMES.index, tags)) for tags in IOB2]
TEXTS = list(map(" ".join, WORDS))
SPANS = [[(2, 10, "PER"), (17, 20, "PER"), (21, 24, "PER"), (28, 32, "LOC")], []]


def lines(**columns):
    return "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))


def columns(form, tags, opening=""):
    sentences = ([form.format(n, *both) for n, both in enumerate(zip(*x, strict=True), 1)] for x in zip(WORDS, tags))  # noqa: B905
    return "\n\n".join(opening + "\n".join(sentence) for sentence in sentences) + "\n"


def objects(start, end, label):
    return [[dict(zip((start, end, label), span, strict=True)) for span in spans] for spans in SPANS]


def retagged(tags, **changes):
    return [[changes.get(tag.replace("-", "_"), tag) for tag in each] for each in tags]


def table(separator, header, rows):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows([header, *rows])
    return file.getvalue()


def task(text, spans, **others):
    results = [{"type": "labels", "value": span} for span in spans] + [{"type": "relation", "from_id": "a"}]
    return {"data": {"text": text}, "annotations": [{"result": results, **others}]}


STUDIO = [[{"start": a, "end": b, "text": TEXTS[0][a:b], "labels": [kind]} for a, b, kind in x] for x in SPANS]
ROWS = [(n, *both) for n in (0, 1) for both in zip(WORDS[n], IOB2[n], strict=True)]
FILES = {
    "studio.json": json.dumps([task("skipped", [], was_cancelled=True), *map(task, TEXTS, STUDIO)]),
    "studio-min.json": json.dumps([{"text": TEXTS[0], "label": STUDIO[0]}, {"text": TEXTS[1]}]),
    "studio.csv": table(",", ["label", "text"], [(json.dumps(STUDIO[0]), TEXTS[0]), ("", TEXTS[1])]),
    "spacy.json": json.dumps([[text, {"entities": spans}] for text, spans in zip(TEXTS, SPANS, strict=True)]),
    "spacy-docs.jsonl": lines(text=TEXTS, ents=objects("start", "end", "label"), spans=[{}, {}]),
    "spacy.iob": columns("{1}|NNP|{2}", IOB2).replace("\n\n", "\r").replace("\n", " "),
    "verdicts.jsonl": lines(text=[*TEXTS, "a", ""], spans=[*SPANS, [], []], answer=["accept", "", "ignore", ""]),
    "kaggle.csv": table(",", ["Sentence #", "Word", "Tag"], [(x[0] if x[1] in "#No" else "", *x[1:]) for x in ROWS]),
    "rows.tsv": table("\t", ["sentence_id", "words", "labels"], ROWS),
    "quoted.tsv": '"word"\t"tag"\n' + columns('"{1}"\t"{2}"', IOB2).replace('"""', '""""'),
    "spaced.tsv": table("\t", ["text", "labels"], zip(TEXTS, map(" ".join, IOB2), strict=True)),
    "numbered.conllu": columns("{0}\t{1}\t{2}", IOB2, "# text = a label\n"),
    "universal.iob2": columns("{0}\t{1}\t{2}\t-\tannotator", IOB2),
    "nested.tsv": columns("{0}\t{1}\t{2}\tO", IOB2, "#\tsource\t[2009]\n").replace("I-PER\tO", "I-PER\tB-LOC"),
    "tag-first.bio": columns("{2}\t{1}", IOB2),
    "chinese.bmes": columns("{1} {2}", retagged(IOB2, I_PER="M-PER")),
    "suffixes.txt": columns("{1} {2}", retagged(IOB2, B_PER="PER_B", I_PER="PER_I", B_LOC="LOC_B")),
    "names.jsonl": lines(tokens=WORDS, tags=BIOES),
    "hub.jsonl": lines(id="01", tokens=WORDS, pos_tags=NUMBERS, chunk_tags=NUMBERS, ner_tags=NUMBERS),
    "spaced.jsonl": lines(text=TEXTS, labels=list(map(" ".join, IOB2))),
    "doccano.jsonl": lines(text=TEXTS, label=SPANS),
    "doccano-relations.jsonl": lines(text=TEXTS, entities=objects("start_offset", "end_offset", "label")),
    "prodigy.jsonl": lines(text=TEXTS, tokens=[[{}], [{}]], spans=objects("start", "end", "label")),
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + columns("{1} NNP I-NP {2}", IOB1),
    "windows.txt": "\ufeff" + columns("{1} {2}", IOB2).replace("\n", "\r\n"),
    "header.tsv": "word\ttag\n" + columns("{1}\t{2}", IOB2),
    "comments.conll": columns("{1} _ _ {2}", IOB2, "# id 7\tdomain=en\n# a note\n"),
}


def read(folder, name, content, keys=Columns(), names=()):  # noqa: B008
    (folder / name).write_text(content, encoding="utf-8", newline="")
    return read_tagged(folder / name, keys, names)


def assert_whole(examples):
    assert [(each.text, entities_of(each)) for each in examples] == list(zip(TEXTS, SPANS, strict=True))


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_entities(tmp_path, name):
    assert_whole(read(tmp_path, name, FILES[name]))


def test_what_datasets_saves_is_read_with_its_names_or_with_the_recipes(tmp_path):
    kinds = {"tokens": datasets.List(datasets.Value("string")), "ner": datasets.List(datasets.ClassLabel(names=NAMES))}
    saved = datasets.Dataset.from_dict({"tokens": WORDS, "ner": NUMBERS}, datasets.Features(kinds))
    saved.to_parquet(tmp_path / "a.parquet")
    assert_whole(read_tagged(tmp_path / "a.parquet", Columns()))
    for name, save in (("a.jsonl", saved.to_json), ("a.csv", saved.to_csv)):
        save(tmp_path / name)
        assert_whole(read_tagged(tmp_path / name, Columns(), NAMES))
        with pytest.raises(MtnlgError, match=r"line \d: the tag 0 is a number.*labels: \[O, B-PER\]"):
            read_tagged(tmp_path / name, Columns())


def test_offsets_in_utf_16_are_known_by_the_text_that_a_span_quotes(tmp_path):
    spans = [[{"start": start, "end": start + 3, "text": "Ada", "labels": ["PER"]}] for start in (3, 5)]
    examples = read(tmp_path, "a.jsonl", lines(text=["🙂🙂 Ada"] * 2, label=spans))
    assert [each.spans for each in examples] == [[(3, 6, "PER")]] * 2


def test_conll_u_gives_parts_of_speech_and_a_key_numbers_another_column(tmp_path):
    rows = ["# text = del mar", "1-2\tdel", "1\tde\t_\tADP\tO", "2\tel\t_\tDET\tO", "3\tmar\t_\tNOUN\tB-LOC"]
    content = "\n".join(row + "\t_" * (9 - row.count("\t")) * (row[0] != "#") for row in rows)
    (example,) = examples = read(tmp_path, "a.conllu", content)
    assert (example.text, has_prefixes(examples)) == ("de el mar", False)
    assert tag_labels(examples, prefixed=False) == ("ADP", "DET", "NOUN")
    assert entities_of(read(tmp_path, "a.conllu", content, Columns(label_key="5"))[0]) == [(6, 9, "LOC")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", lines(tokens=[["a", "b"]], tags=[["O"]]), "line 1: it has 2 words and 1 tags"),
        ("a.jsonl", lines(tokens=[["a"]], tags=[[None]]), "None is not a tag"),
        ("a.jsonl", lines(text=["abc"], spans=[[[0, 2, "A"], [1, 3, "B"]]]), "overlap"),
        ("a.jsonl", lines(text=["abc"], spans=[[[1, 4, "A"]]]), "from 1 to 4"),
        ("a.jsonl", lines(text=["abc"], spans=[[{"start": 1}]]), "needs a start, an end and a label"),
        ("a.jsonl", lines(body=["abc"], tags=[[]]), "no column for the text"),
        ("a.txt", "a O\nb\n", "line 2: expected a word and its tag"),
        ("a.txt", "\n", "no examples"),
        ("a.tsv", "Ada left\tB-PER O\n", "line 1: 'B-PER O' is several tags"),
        ("a.jsonl", lines(text=["abc"], spans=[[{"start": 0, "end": 1, "text": "ab", "label": "A"}]]), "quotes 'ab'"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, cause):
    with pytest.raises(MtnlgError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["names.jsonl", "doccano.jsonl"])
@pytest.mark.parametrize("context", [64, 10])
def test_every_piece_is_labelled_and_only_whole_entities_score(tmp_path, name, context):
    examples, tokenizer = read(tmp_path, name, FILES[name]), tiny.bert_tokenizer()
    labels = tag_labels(examples, prefixed=True)
    source = TagSource(PairFormat(tokenizer, context), examples, examples, labels, prefixed=True)
    windows = range(source.training_windows, source.training_windows + source.validation_windows)
    if context == 64:
        expected = []
        for word, tag in zip(WORDS[0], IOB2[0], strict=True):
            expected += [tag, *[tag.replace("B-", "I-")] * (len(tokenizer.encode(word)) - 1)]
        assert len(expected) > len(WORDS[0])
        assert source.sample(0, 0).tags.tolist() == [NO_TAG, *map(labels.index, expected), NO_TAG]
    else:
        assert len(windows) > 3

    def scores(**changes):
        def logits(window):
            tags = [labels[max(tag, 0)] for tag in source.sample(window, 0).tags]
            return np.eye(len(labels))[[labels.index(changes.get(tag.replace("-", "_"), tag)) for tag in tags]]

        return source.metrics([source.predict(window, logits(window)) for window in reversed(windows)])

    assert scores() == {"f1": 1, "precision": 1, "recall": 1}
    # Bob and Eve become one entity, and Oslo none.
    assert scores(B_PER="I-PER", B_LOC="O", I_LOC="O") == {"f1": 1 / 3, "precision": 1 / 2, "recall": 1 / 4}
