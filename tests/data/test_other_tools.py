"""Data sets as `datasets` and pandas save them, with their splits."""

import json

import datasets
import pandas
import pytest

from mtnlg.errors import MtnlgError
from mtnlg_data.bert.labelled import read_labelled
from mtnlg_data.conversations import Keys, open_reader
from mtnlg_data.curation import paths
from mtnlg_data.records.files import find_files
from mtnlg_data.records.reader import read_records

PAIRS = [{"prompt": f"It's ({number})?", "reply": 'So "} {".'} for number in range(3)]
CHATS = [[{"role": "user", "content": x["prompt"]}, {"role": "assistant", "content": x["reply"]}] for x in PAIRS]


def chats(path):
    return list(open_reader([path]).read(lambda conversation: conversation.messages))


def write(folder, names, content=""):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)


def test_what_datasets_saves(tmp_path):
    data = datasets.Dataset.from_dict({"messages": CHATS})
    data.to_csv(tmp_path / "a.csv")
    data.to_pandas().to_feather(tmp_path / "a.feather")
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda _: {"more": 1})
    assert list((tmp_path / "saved/train").glob("cache-*"))
    assert chats(tmp_path / "a.csv") == chats(tmp_path / "a.feather") == chats(tmp_path / "saved") == CHATS


def test_arrow_keeps_the_names_of_classes(tmp_path):
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    data.cast_column("label", datasets.ClassLabel(names=["good", "bad"])).save_to_disk(tmp_path)
    [file] = find_files(tmp_path)
    assert read_labelled(file).labels == ("good", "bad")
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(MtnlgError, match="not valid Arrow"):
        read_labelled(file)


@pytest.mark.parametrize("indent", [None, 1])
def test_one_object_that_holds_a_table(tmp_path, indent):
    frame, path = pandas.DataFrame(PAIRS), tmp_path / "a.json"
    forms = [json.loads(frame.to_json(orient=orient)) for orient in ("columns", "index", "split", "table")]
    for form in (*forms, frame.to_dict("list"), {"version": 1, "data": [{"chat": chat} for chat in CHATS]}):
        path.write_text(json.dumps(form, indent=indent))
        assert chats(path) == CHATS
    for records in ([{"text": "a", "data": PAIRS}], [{"data": PAIRS}] * 2):
        path.write_text("\n".join(json.dumps(record, indent=indent) for record in records))
        assert [record.fields for record in read_records(path)] == records


def test_spaces_around_cells(tmp_path):
    write(tmp_path, "a.csv", 'id,text\n1, "a, b"\n2, "c"\n3," ""d"""\n4, "e" f\n')
    reader = open_reader([tmp_path / "a.csv"])
    assert list(map("".join, reader)) == ["a, b", "c", ' "d"', ' "e" f']
    assert "begin or end with a space" in reader.notes[-1]


def test_a_chat_with_only_a_blank_reply_is_left_out(tmp_path):
    blank = [CHATS[0][0], {"role": "assistant", "content": " "}]
    write(tmp_path, "a.json", json.dumps([{"messages": chat} for chat in (blank, *CHATS)]))
    assert chats(tmp_path) == CHATS


def test_a_chat_among_texts_is_not_dropped(tmp_path):
    write(tmp_path, "a.json", json.dumps([{"text": "a"}, {"text": "b", "messages": CHATS[0]}]))
    with pytest.raises(MtnlgError, match="it is a chat"):
        list(open_reader([tmp_path]))
    assert list(open_reader([tmp_path], Keys(text="text"))) == [["a"], ["b"]]


def test_source_code_is_text(tmp_path):
    write(tmp_path, "train.py test.py __pycache__/a.pyc", code := "a,b = 1,2\nc,d = 3,4\ne,f = 5,6\n")
    assert list(map("".join, open_reader([tmp_path]))) == [code] * 2
    write(tmp_path, "package.json", '{"name": "a"}')
    with pytest.raises(MtnlgError, match=r"package\.json.*with a glob"):
        list(open_reader([tmp_path]))


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("data/train-0.parquet extra.csv", "data/validation-0.parquet", "data/test-0.parquet"),
        ("train/a.jsonl train/test_cases.jsonl", "dev/a.jsonl", "test/a.jsonl"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("a_train.json", "a_eval.json", "a_eval.json"),
        ("blood_test.txt training_log.txt",) * 3,
        ("contest.csv train.csv",) * 3,
        ("dev.csv test.csv",) * 3,
    ],
)
def test_a_folder_gives_one_split(tmp_path, train, validation, test):
    write(tmp_path, f"{train} {validation} {test}")
    for split, names in {"train": train, "validation": validation, "test": test}.items():
        assert find_files(tmp_path, split) == [tmp_path / name for name in names.split()]


def test_curation_reads_the_training_split_and_decontaminates_against_all(tmp_path, capsys):
    write(tmp_path, "README.md test.jsonl train.jsonl")
    assert paths.find_files([str(tmp_path)], "key", tmp_path / "out") == [tmp_path / "train.jsonl"]
    assert "test.jsonl" in capsys.readouterr().err
    assert len(paths.find_files([str(tmp_path)], "key", tmp_path / "out", for_training=False)) == 3
