import gzip
from pathlib import Path

import pytest

from mtnlg.errors import MtnlgError
from mtnlg_data.documents import DocumentReader


def reader(path: Path, content: bytes, skip_bad: bool = False) -> DocumentReader:
    path.write_bytes(content)
    return DocumentReader([path], skip_bad=skip_bad)


def texts(documents: DocumentReader) -> list[str]:
    return ["".join(chunks) for chunks in documents]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.JSONL.gz", "misnamed.txt"])
def test_harmless_quirks_change_no_record(tmp_path: Path, encoding: str, name: str) -> None:
    content = '\ufeff{"text": ""}\r\n\r\n{"text": "a\u2028b"}\r\n\ufeff{"id": 1, "text": "é\\r\\n"}'.encode(encoding)
    documents = reader(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)
    assert texts(documents) == ["a\u2028b", "é\r\n"]
    assert documents.empty_documents == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_one_document(tmp_path: Path, encoding: str) -> None:
    assert texts(reader(tmp_path / "a.txt", "one\r\n\r\ntwo 🙂\n".encode(encoding))) == ["one\n\ntwo 🙂\n"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "no text in"),
        ("a.txt", b" \n", "no text in"),
        ("a.jsonl", b'{"texts": "x"}', "line 1: .*no key 'text'. Did you mean 'texts'"),
        ("a.jsonl", b'{"text": "x"}\n["x"]', "line 2: expected one JSON object"),
        ("part-0000", b'{"content": "a"}\n{"content": "b"}', "line 1: .*no key 'text'.*content"),
        ("export", b"review,stars\nfine,4\nbad,1\n", "line 2: .*no key 'text'.*review, stars"),
        ("a.jsonl", b'{"text": "x"}\n' * 499 + b'{"text": "cut', "line 500: not valid JSON"),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' should be a string"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "line 1: .*nested too deeply"),
        ("a.jsonl", b'\n{"text": "caf\xe9"}', "line 2: .*not UTF-8"),
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9", "line 20001: .*not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1: a NUL byte"),
        ("a.txt.gz", gzip.compress(b"some text")[:-6], "damaged or cut short"),
        ("a.zst", b"\x28\xb5\x2f\xfd\0\0", "damaged or cut short"),
        ("a.xz", b"\xfd7zXZ\0", "xz file"),
        ("a.wet", b"WARC/1.0\r\n", "mtnlg-data curate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_file_and_cause(tmp_path: Path, name: str, content: bytes, message: str) -> None:
    with pytest.raises(MtnlgError, match=message) as error:
        texts(reader(tmp_path / name, content))
    assert name in str(error.value)


def test_skipped_lines_are_counted(tmp_path: Path) -> None:
    documents = reader(tmp_path / "a.jsonl", b'{"text": "a"}\n{"text\n{"text": "\xff"}\n{"text": "b"}', skip_bad=True)
    assert texts(documents) == texts(documents) == ["a", "b"]
    assert documents.bad_lines == 2
    assert "line 2" in str(documents.first_bad_line)
