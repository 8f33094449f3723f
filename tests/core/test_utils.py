"""The plumbing that the commands share: text files, JSON, YAML, atomic writes and the progress display."""

import gzip
import io
from pathlib import Path
from unittest.mock import Mock

import pytest

from mtnlg.errors import MtnlgError
from mtnlg.utils import progress
from mtnlg.utils.cli import run_command
from mtnlg.utils.files import atomic_write, read_json
from mtnlg.utils.progress import ProgressDisplay
from mtnlg.utils.text_files import open_text, read_text
from mtnlg.utils.yaml_file import dump_yaml, parse_yaml, yaml_text


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_honoured_and_line_ends_become_lf(tmp_path, encoding, compress):
    (tmp_path / "a").write_bytes(compress('\ufeff{"é":\r\n"🙂"\r}\n'.encode(encoding)))
    assert read_text(tmp_path / "a") == '{"é":\n"🙂"\n}\n'
    assert read_json(tmp_path / "a") == {"é": "🙂"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[\r\n"caf\xe9"]', "line 2: not UTF-8"),
        ('\ufeff[\n\n"\ud800"]'.encode("utf-16-le", "surrogatepass"), "line 3: not UTF-8"),
        (b"\x20\x00\x41\x42", "line 1: a NUL byte"),
        (b"[1,\n2", "line 2: not valid JSON"),
        (b"[" * 100_000, "line 1: the JSON is too deep"),
        (b"", "line 1: not valid JSON"),
        (gzip.compress(b"[]")[:-6], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(MtnlgError, match=message):
        read_json(tmp_path / "a")


def test_bad_bytes_can_be_replaced(tmp_path):
    (tmp_path / "a").write_bytes(b"caf\xe9\nb")
    with open_text(tmp_path / "a", "replace") as lines:
        assert list(lines) == ["caf\ufffd\n", "b"]


@pytest.mark.parametrize("locked", [False, True])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, locked):
    with atomic_write(tmp_path / "a", locked) as file:
        file.write(b"old")
        assert not (tmp_path / "a").exists()
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a", locked) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    with atomic_write(tmp_path / "a") as last, atomic_write(tmp_path / "a") as first:
        last.write(b"last")
        first.write(b"the first")
    assert (tmp_path / "a").read_bytes() == b"last"


def test_yaml_scalars_follow_version_1_2():
    values = parse_yaml("[1e-4, 1.0e-05, 010, 1_000, .5, ~, True, '1', no, 1:30, 2024-01-02, =, <<, {1: }]", "a", [])
    expected = [1e-4, 1e-5, 10, 1000, 0.5, None, True, "1", "no", "1:30", "2024-01-02", "=", "<<", {"1": None}]
    assert repr(values) == repr(expected)


def test_yaml_aliases_are_shared_and_duplicate_keys_are_collected():
    errors = []
    values = parse_yaml("a: &x [1]\nb: 1\nb: *x", "a", errors)
    assert values["a"] is values["b"]
    assert errors == ["b: given twice, on lines 2 and 3. Keep one."]


@pytest.mark.parametrize(
    "text", ["a: 1\n\tb: 2", "&a [*a]", "[" * 1000, "!!bool x", "!!int ''", "\x01", "%YAML 1.9\n---\na", "9" * 5000]
)
def test_bad_yaml_is_a_plain_error(text):
    with pytest.raises(MtnlgError, match="not valid YAML"):
        parse_yaml(text, "a", [])


def test_dumped_yaml_reads_back_in_order():
    values = {"z": [1e-8, 1e22, None, True], "a": ["1e5", "010", "", "null", "é\x85🙂\udcff", "a: b\n", "x  y " * 99]}
    assert repr(parse_yaml(dump_yaml(values), "a", [])) == repr(values)


def test_a_recipe_that_the_first_release_stored_reads_the_same():
    text = yaml_text(Path(__file__).parents[1] / "fixtures/run-v1/run/recipe.yaml", "a recipe.")
    assert dump_yaml(parse_yaml(text, "a", [])).replace(".0e-", "e-") == text.replace(".0e-", "e-")


def test_a_log_gets_plain_lines_of_progress(monkeypatch, capsys):
    with ProgressDisplay() as display:
        task = display.add_task("[/a]\x1b", total=2000)
        display.advance(task, 999)
        monkeypatch.setattr(progress, "LOG_SECONDS", 0)
        display.advance(task)
        display.update(display.add_task("", total=None), description="Reading")
    assert capsys.readouterr().err.splitlines()[:2] == ["[/a]\\x1b: 1,000 of 2,000", "Reading, 0 s"]


def test_a_terminal_gets_a_bar_and_no_markup(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with ProgressDisplay(in_bytes=True) as display:
        display.advance(display.add_task("[/a]:smile:", total=2000), 1000)
    assert "[/a]:smile:: 1.0 kB of 2.0 kB" in terminal.getvalue()


@pytest.mark.parametrize("shape", ["[{0}, {0}, {0}]", "{{x: {0}, y: {0}}}"])
def test_an_alias_bomb_is_refused_before_anything_expands_it(shape):
    levels = [f"k{level + 1}: &k{level + 1} {shape.format(f'*k{level}')}" for level in range(60)]
    with pytest.raises(MtnlgError, match=r"a\.yaml: its aliases .* repeat far too much"):
        parse_yaml("\n".join(["k0: &k0 x", *levels]), "a.yaml", [])
    assert len(parse_yaml(f"a: &a {list(range(600))}\nb: [{'*a, ' * 20}]", "a.yaml", [])["b"]) == 20


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(28, "No space left on device", "a/b"), "a/b: No space left on device. Free some space, or write"),
        (OSError(30, "Read-only file system", Path("a")), "a: Read-only file system. Write to another disk"),
        (OSError(24, "Too many open files"), "Too many open files. Raise `ulimit -n`."),
        (MemoryError(), "out of memory. Free some"),
    ],
)
def test_a_command_words_the_systems_errors(capsys, error, message):
    with pytest.raises(SystemExit, match="1"):
        run_command("name", Mock(side_effect=error))
    assert capsys.readouterr().err.startswith(f"name: error: {message}")
