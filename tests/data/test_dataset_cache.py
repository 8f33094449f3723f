import subprocess
import sys
from pathlib import Path

import pytest

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.conversations import Keys
from mtnlg_data.dataset_cache import check_source, prepare, train_vocabulary
from mtnlg_data.indexed_dataset import IndexedDataset


@pytest.fixture
def corpus(tmp_path: Path, prose: str) -> Path:
    (tmp_path / "data").mkdir()
    (tmp_path / "data/corpus.txt").write_text(prose, encoding="utf-8")
    return tmp_path / "data/corpus.txt"


def test_the_cache_is_keyed_by_content_and_tokenizer(corpus: Path, small_tokenizer: Tokenizer, tmp_path: Path) -> None:
    cache = tmp_path / "cache"
    prefix = prepare(corpus, small_tokenizer, cache)
    written = Path(f"{prefix}.bin").stat().st_ino
    assert list(corpus.parent.iterdir()) == [corpus]
    moved = corpus.rename(tmp_path / "moved.txt")
    assert prepare(moved, small_tokenizer, cache) == prefix
    assert Path(f"{prefix}.bin").stat().st_ino == written
    assert prepare(moved, Tokenizer.train_bpe([], 257), cache) != prefix
    moved.write_text("edited")
    assert prepare(moved, small_tokenizer, cache) != prefix


def test_the_cache_is_keyed_by_the_text_key(small_tokenizer: Tokenizer, tmp_path: Path) -> None:
    (tmp_path / "a.jsonl").write_text('{"text": "one", "title": "two"}')
    for key, expected in [("text", "one"), ("title", "two")]:
        dataset = IndexedDataset(prepare(tmp_path / "a.jsonl", small_tokenizer, tmp_path / "cache", Keys(key)))
        assert small_tokenizer.decode(dataset[0].tolist(), skip_special=True) == expected


def test_processes_agree_with_shared_and_separate_caches(corpus: Path, tmp_path: Path) -> None:
    script = (
        "import sys; from mtnlg_data.dataset_cache import *; from mtnlg_data.blend import Blend;"
        "_, text, cache = sys.argv;"
        "blend = Blend([prepare(text, train_vocabulary([text], 400, cache), cache)], [1], 8, 1, 0);"
        "print(blend.tokens(blend.next_batch(4)), blend.state())"
    )
    processes = [
        subprocess.Popen([sys.executable, "-c", script, corpus, tmp_path / cache], stdout=subprocess.PIPE)
        for cache in ("shared", "shared", "own")
    ]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_a_dataset_is_checked_against_the_tokenizer(corpus: Path, small_tokenizer: Tokenizer, tmp_path: Path) -> None:
    prefix, other = prepare(corpus, small_tokenizer, tmp_path), Tokenizer.train_bpe([], 257)
    for name in (prefix, f"{prefix}.bin", f"{prefix}.idx"):
        assert prepare(name, small_tokenizer, tmp_path) == prefix
    with pytest.raises(MtnlgError, match="another tokenizer"):
        prepare(prefix, other, tmp_path)
    with pytest.raises(MtnlgError, match="already tokenized"):
        train_vocabulary([prefix], 300, tmp_path)
    Path(f"{prefix}.meta.json").unlink()
    assert prepare(prefix, small_tokenizer, tmp_path) == prefix
    with pytest.raises(MtnlgError, match="outside the vocabulary of 257"):
        prepare(prefix, other, tmp_path)


def test_a_bad_line_stops_vocabulary_training(tmp_path: Path) -> None:
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n{"text"')
    with pytest.raises(MtnlgError, match="line 2"):
        train_vocabulary([tmp_path / "a.jsonl"], 300, tmp_path / "cache")


def test_check_source(corpus: Path, tmp_path: Path) -> None:
    for name, content in {"empty.txt": "", "half.bin": "xx", "a.jsonl": '{"body": "x"}'}.items():
        (tmp_path / name).write_text(content)
    assert check_source(corpus) is check_source(tmp_path / "a.jsonl", Keys("body")) is None
    assert "no key 'text'" in str(check_source(tmp_path / "a.jsonl", Keys()))
    for name, message in {
        "empty.txt": "no text",
        "half": "half.idx is missing",
        "x": "not exist",
        "*.csv": "matches no file",
    }.items():
        assert message in str(check_source(tmp_path / name))
