import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from warcio import StatusAndHeaders, WARCWriter

from mtnlg.errors import MtnlgError
from mtnlg_data.curation.filters.task_texts import task_texts
from mtnlg_data.curation.paths import find_files
from mtnlg_data.curation.reading import read_records
from mtnlg_data.curation.web import main_text

TEXTS = ["Un café, s'il vous plaît.", "two\nlines"]
COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True)}


def parquet(column: list) -> bytes:
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(column)), "text": column}), file := io.BytesIO())
    return file.getvalue()


def warc(*pages: tuple[str, dict[str, str] | None, bytes]) -> bytes:
    """A page with no HTTP headers is a WET record."""
    writer = WARCWriter(file := io.BytesIO(), gzip=False)
    for status, headers, body in pages:
        options = {"http_headers": StatusAndHeaders(status, list(headers.items()), "HTTP/1.1")} if headers else {}
        kind, content_type = ("response", "") if headers else ("conversion", "text/plain")
        page = writer.create_warc_record(
            "http://a.example/", kind, io.BytesIO(body), len(body), content_type, **options
        )
        writer.write_record(page)
    return file.getvalue()


WET = warc(*(("", None, text.encode()) for text in TEXTS))
FILES = {
    "a.jsonl": f'\ufeff{{"text": "{TEXTS[0]}"}}\r\n\r\n{{"text": "two\\nlines"}}'.encode(),
    "a.parquet": parquet(TEXTS),
    "a.wet": WET,
    "misnamed": WET,
    "a.warc": warc(*(("200 OK", {"Content-Type": "text/plain"}, text.encode()) for text in TEXTS)),
}


def read(path: Path, content: bytes, skip_bad: bool = False, longest: int = 1000) -> list:
    path.write_bytes(content)
    return list(read_records(path, "text", longest, skip_bad))


@pytest.mark.parametrize("suffix", COMPRESSIONS)
@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_texts(tmp_path: Path, name: str, suffix: str) -> None:
    content = COMPRESSIONS[suffix](FILES[name])
    assert [record.text for record in read(tmp_path / (name + suffix), content)] == TEXTS
    with pytest.raises(MtnlgError, match=name):
        read(tmp_path / (name + suffix), content[:-8])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Exported today\n\nID,Text\r\n1,"{}"\r\n2,"{}"\r\n'.format(*TEXTS)),
        ("a.tsv", 'text\tid\n{}\t1\n"{}"\t2\n'.format(*TEXTS)),
        ("misnamed.txt", 'id;text\n1;{}\n2;"{}"\n'.format(*TEXTS)),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1)),
    ],
    ids=["csv", "tsv", "misnamed", "array"],
)
def test_a_table_or_an_array_has_a_document_in_each_row(tmp_path: Path, name: str, content: str) -> None:
    assert [record.text for record in read(tmp_path / name, content.encode())] == TEXTS


def test_a_warc_cut_within_a_record_is_refused(tmp_path: Path) -> None:
    whole = FILES["a.warc"]
    for size in range(whole.rindex(b"WARC/1.0") + 1, len(whole) - 4):
        with pytest.raises(MtnlgError, match="record 2"):
            read(tmp_path / "a.warc", whole[:size])


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "utf-8"])
@pytest.mark.parametrize("stated", ["utf-8", "iso-8859-1", "utf-16le"])
def test_a_byte_order_mark_overrides_the_stated_charset(tmp_path: Path, codec: str, stated: str) -> None:
    page = ("200 OK", {"Content-Type": f"text/html; charset={stated}"}, "\ufeff<p>naïve 🙂</p>".encode(codec))
    assert [(text, kind) for _, text, kind in read(tmp_path / "a.warc", warc(page))] == [("<p>naïve 🙂</p>", "html")]


def test_pages_are_decoded_as_their_servers_sent_them(tmp_path: Path) -> None:
    html, packed = {"Content-Type": "text/html"}, gzip.compress("<p>naïve</p>".encode())
    content = warc(
        ("200 OK", {"Content-Type": "text/html; charset=KOI8-R"}, "<p>Привет</p>".encode("koi8-r")),
        ("200 OK", html, '<meta charset="shift_jis"><p>日本語</p>'.encode("shift-jis")),
        (
            "200 OK",
            html | {"Content-Encoding": "gzip", "Transfer-Encoding": "chunked"},
            b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed),
        ),
        ("200 OK", html, "<p>marked 🙂</p>".encode("utf-16")),
        ("200 OK", html, "\ufeff<p>big-endian</p>".encode("utf-16-be")),
        ("404 Not Found", html, b"<p>Gone</p>"),
        ("200 OK", {"Content-Type": "image/png"}, b"\x89PNG"),
    )
    found = [main_text(text) if kind == "html" else text for _, text, kind in read(tmp_path / "a.warc", content)]
    assert found == [
        "Привет",
        "日本語",
        "naïve",
        "marked 🙂",
        "big-endian",
        "HTTP status 404",
        "not text, but image/png",
    ]


@pytest.mark.parametrize(
    ("body", "kind"),
    [(b"<DIV>a" * 1001, "other"), (b"%PDF-1.4\0\x89", "other"), (b"<div id=a><ul><li>a</ul></div>" * 2000, "html")],
    ids=["deep", "binary", "long"],
)
def test_a_page_that_would_stall_or_spoil_extraction_is_counted(tmp_path: Path, body: bytes, kind: str) -> None:
    assert [record.kind for record in read(tmp_path / "a.html", body)] == [kind]


def test_common_crawls_own_files(real_data: Path) -> None:
    (page,), (plain,) = (read_records(path, "text", 10**6, False) for path in sorted(real_data.glob("commoncrawl/*")))
    assert (page.kind, plain.kind) == ("html", "text")
    assert "an.wikipedia.org/wiki/Escopete" in page.origin
    assert "Escopete ye un municipio" in main_text(page.text)
    assert "Menú principal" in plain.text
    assert "Menú principal" not in main_text(page.text)


@pytest.mark.parametrize(
    ("name", "content", "where", "left"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "cu\n{"text": "b"}', "line 2: not valid JSON", ["a", "b"]),
        ("a.jsonl", b'{"text": "a"}\n{"txet": "b"}', "line 2: .*Did you mean 'txet'", ["a"]),
        ("a.txt", b"a\ncaf\xe9\nb", "line 2: .*not UTF-8", ["a\nb"]),
        ("a.png", b"\x89PNG\0\0\nabc", "line 1: a NUL", []),
        ("a.parquet", parquet(["a", None, "b"]), "row 2: 'text' should be a string", ["a", "b"]),
        ("a.parquet", parquet([1]), "row 1: 'text' should be a string", []),
        ("a.csv", b"id,text\n1,a\n2,b,c\n3,d\n", "line 3: 3 cells", ["a", "d"]),
        ("a.csv", b"question,answer\na,b\n", "line 2: .*no key 'text'", []),
        ("a.wet", WET[:-8], "record 2: damaged", TEXTS[:1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_names_its_place(tmp_path: Path, name: str, content: bytes, where: str, left: list) -> None:
    with pytest.raises(MtnlgError, match=f"{name}, {where}"):
        read(tmp_path / name, content)
    records = read(tmp_path / name, content, skip_bad=True)
    assert [record.text for record in records if record.kind != "bad"] == left
    assert len(records) == len(left) + 1


def test_a_long_text_file_comes_in_parts_that_know_their_lines(tmp_path: Path, prose: str) -> None:
    text = prose + "x" * 5000
    records, line = read(tmp_path / "a.txt", text.encode()), 1
    assert "".join(record.text for record in records) == text
    for record in records:
        assert len(record.text) <= 1000
        assert record.origin.endswith(f"line {line}")
        line += record.text.count("\n")


def test_files_folders_and_globs(tmp_path: Path) -> None:
    for name in ("b.txt", "sub/a[1].txt", "sub/c.md", ".hidden/d.txt", "out/e.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path / "sub")

    def find(*patterns: str) -> list[str]:
        return [path.name for path in find_files([f"{tmp_path}/{name}" for name in patterns], "key", tmp_path / "out")]

    assert find("sub/a[1].txt", ".") == ["a[1].txt", "b.txt", "c.md"]
    assert find("*/*.md", "?.txt") == ["c.md", "b.txt"]
    (tmp_path / "sub/knot").symlink_to("knot")
    for pattern, message in (("*.pdf", "no file at"), ("out", "inside the output"), ("sub", "knot does not exist")):
        with pytest.raises(MtnlgError, match=message):
            find(pattern)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("race.txt", b'{"options": [["x", "a, b"]], "id": 3}'),
        ("squad.json", b'{\n "data": [{"context": "a, b"}]\n}'),
        ("task.jsonl", b'{"q": "x"}\r\n{"passage": "a, b"}'),
        ("glue.tsv", b'id\tsentence\n"1\ta, b\n'),
        ("sheet.csv", b'\xef\xbb\xbfid;text\r\n1;"a, b"'),
        ("rows.parquet", parquet([["a, b"]])),
        ("headless.csv", b'1,"a, b"\n2,c\n'),
        ("ragged.tsv", b"id\tsentence\n1\tc\n2\tc\ta, b\n"),
        ("strings.json", b'["x", ["a, b"]]'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_task_files_are_read_as_published(tmp_path: Path, name: str, content: bytes) -> None:
    (tmp_path / name).write_bytes(content)
    assert "a, b" in list(task_texts(tmp_path / name))
