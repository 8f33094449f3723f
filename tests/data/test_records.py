"""The reader of records, on files that other tools wrote."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from mtnlg.errors import MtnlgError
from mtnlg_data.records import files
from mtnlg_data.records.files import find_files
from mtnlg_data.records.reader import file_format, read_records

ROWS = [
    {"id": "1", "text": 'She said "no", twice; or\tthrice.', "kind": "naïve\u2028one"},
    {"id": "2", "text": " two\nlines, 日本語 ", "kind": ""},
    {"id": "3", "text": '"Quoted"', "kind": "text"},
]


def table(separator=",", above="", rows=ROWS, **options):
    content = io.StringIO()
    csv.writer(content, delimiter=separator, lineterminator="\n", **options).writerows(
        [rows[0], *(row.values() for row in rows)]
    )
    return above + content.getvalue()


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record.fields for record in read_records(path, **options)]


FORMS = {
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS, indent=0),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "bars.csv": table("|"),
    "tabs.tsv": table("\t"),
    "quoted.tsv": table("\t", quoting=csv.QUOTE_ALL),
    "declared.csv": table(";", "sep=;\n"),
    "title.csv": table(",", "Report,,\n,,\n"),
    "known title.csv": table(",", "Messages\n"),
    "bare title.csv": table(";", "Sales, by month\n"),
    "comments.csv": table(",", "# Exported: today, 9:00, by me\n# Source: shop\n"),
    "details.csv": table(",", "Exported,today,by me\n\n"),
    "padded.csv": table().replace("id,text,kind\n", "id ,text\xa0,kind  \n\n,,\n") + ",,\n \n",
    "joined.csv": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(tmp_path, name):
    for encoding, ending in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]:
        content = FORMS[name].replace("\n", ending).encode(encoding)
        for saved_as in (name, name.upper(), "part-0000", "misnamed.txt"):
            assert read(tmp_path / saved_as, content) == ROWS
            assert file_format(tmp_path / saved_as) != "text"
        assert read(tmp_path / f"{name}.gz", gzip.compress(content)) == ROWS


def test_parquet_loses_the_nulls_that_fill_its_structs(tmp_path):
    rows = [{"items": [{"a": 1}, {"b": {"c": "d"}}], "n": None}, {"items": [], "n": 2}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "part-0")
    content = (tmp_path / "part-0").read_bytes()
    assert read(tmp_path / "part-0", content) == read(tmp_path / "a.gz", gzip.compress(content)) == rows
    assert list(read_records(tmp_path / "part-0"))[1].where.endswith("part-0, row 2")
    with pytest.raises(MtnlgError, match="not valid Parquet"):
        read(tmp_path / "cut.parquet", content[:-9])


@pytest.mark.parametrize(
    "prose",
    [
        "Hello, world\nGoodbye, moon\nYes, sir\n",
        "Well, I asked a question, and waited.\nNo, she said, not today.\n",
        "A question, an answer\nA day, a night\n",
        "Question\nWhy, then?\nAnswer\nBecause, well.\n",
        "He came; he saw.\nShe left; he wept.\nIt rained; it froze.\n",
        "\tif a:\n\t\treturn b\n\treturn c\n",
        "[1] A note, with commas.\n[2] Another, too.\n",
        '{"a": 1}\nis how JSON looks.\n',
        "one,two\n",
        "| question | answer |\n|---|---|\n| Why? | So. |\n",
    ],
)
def test_prose_is_no_table(tmp_path, prose):
    (tmp_path / "a").write_text(prose)
    assert file_format(tmp_path / "a") == "text"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,First one.\n2,Second one.\n3,Third one.\n", "table"),
        ("Go.\tVa !\nRun!\tCours !\nWho?\tQui ?\n", "table"),
        ("text, label\nFine, 1\n", "table"),
        ('"review","stars"\n"Fine","4"\n"Bad","1"\n', "table"),
        ('My export\n\n{"a": 1}\n{"a": 2}\n', "json lines"),
    ],
)
def test_records_are_no_prose(tmp_path, content, expected):
    for name in ("a.txt", "a.md"):
        (tmp_path / name).write_text(content)
    assert (file_format(tmp_path / "a.txt"), file_format(tmp_path / "a.md")) == (expected, "text")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\nOne, two\n"Three, ""four"""\n', [{"text": "One, two"}, {"text": 'Three, "four"'}]),
        ('Title\n\ntext\n"Hi," he said\n', [{"text": '"Hi," he said'}]),
        ('a\tb\n"open\t1\nshut"x\t2\n', [{"a": '"open', "b": "1"}, {"a": 'shut"x', "b": "2"}]),
        ('a, b\n1, "x, y"\n', [{"a": "1", "b": "x, y"}]),
        (",text,\n0,a,\n", [{"column 1": "0", "text": "a"}]),
        ("Title\nreview;stars\nfine, good;4,5\n", [{"review": "fine, good", "stars": "4,5"}]),
        ("kind,body\ntext,hello\nimage,cat\n", [{"kind": "text", "body": "hello"}, {"kind": "image", "body": "cat"}]),
        ("text,label\n", []),
    ],
)
def test_typed_tables(tmp_path, content, expected):
    assert read(tmp_path / "a.csv", content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,n\n"a\nb",1\none, two,0\n', "line 4: 3 cells"),
        ("a.csv", 'text,n\nfine,1\n"open,0\nmore,1\n', "line 3: a quote"),
        ("a.csv", b"text,n\ncaf\xe9,1\n", "line 2: not UTF-8"),
        ("a.csv", "text,text\na,b\n", "two columns called 'text'"),
        ("a.json", '[\n{"a": 1},\n{"a": tru}\n]' + " " * 99, "line 3: not valid JSON.*Correct"),
        ("a.json", '[\n{"a": 1},\n{"a": "cut', "line 3: not valid JSON.*cut short"),
        ("a.json", '[\n{"a": 1}\n', "closing ] is missing"),
        ("a.json", '[\n{"a": 1},\n"b"]', "line 3: expected a JSON object"),
        ("a.xlsx", b"PK\x03\x04", "zip or Office"),
    ],
)
def test_a_bad_file_names_the_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(MtnlgError, match=f"{name}.* {message}"):
        read(tmp_path / name, content)


def test_an_array_is_read_as_json_reads_it_wherever_its_chunks_end(tmp_path, monkeypatch):
    rng = random.Random(0)
    values = ['🙂\\"]}', -1.5e-7, float("-inf"), None, True, [[], {"a": "b" * 99}], 12345678901234567890]
    for size in range(1, 40):
        monkeypatch.setattr(files, "CHUNK_CHARACTERS", size)
        rows = [{"a": rng.choices(values, k=3)} for _ in range(9)]
        assert read(tmp_path / "a.json", json.dumps(rows, indent=rng.choice([None, 1]))) == rows


def test_an_array_is_streamed(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 400}] * 5000))
    tracemalloc.start()
    count, (_, peak) = sum(1 for _ in read_records(tmp_path / "a.json")), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 5000
    assert peak < (tmp_path / "a.json").stat().st_size / 4


def test_folders_and_globs_give_their_files_in_order(tmp_path):
    for name in ("b.jsonl", "a/z.jsonl", "[c].jsonl", ".hidden", ".git/x", "README.md", "_SUCCESS", "a/README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def found(pattern):
        return [str(file.relative_to(tmp_path)) for file in find_files(tmp_path / pattern)]

    assert found("") == found("**") == found("**/*.jsonl") == ["[c].jsonl", "a/z.jsonl", "b.jsonl"]
    assert found("[c].jsonl") == ["[c].jsonl"]
    assert found("**/*.md") == ["README.md", "a/README.md"]
    for pattern, message in [("*.csv", "matches no file"), ("x.csv", "does not exist")]:
        with pytest.raises(MtnlgError, match=message):
            found(pattern)
