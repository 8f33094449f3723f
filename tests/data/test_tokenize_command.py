import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.cli import main
from mtnlg_data.indexed_dataset import IndexedDataset


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": ""}\n{"text": "b c"}\n')
    Path("d.txt").write_text("d")


def tokenize(arguments: str) -> object:
    with pytest.raises(SystemExit) as exit_:
        main(["tokenize", *arguments.split()])
    return exit_.value.code


def test_each_document_comes_back_with_one_end_token(capsys: pytest.CaptureFixture[str]) -> None:
    assert tokenize("a.jsonl d.txt --train-vocab 300 --out out/set") == 0
    tokenizer = Tokenizer.load("out/set.tokenizer")
    texts = [tokenizer.decode(ids.tolist()) for ids in IndexedDataset("out/set")]
    assert texts == ["a<|endoftext|>", "b c<|endoftext|>", "d<|endoftext|>"]
    summary = capsys.readouterr().out
    assert "1 empty, 0 bad" in summary
    assert "out/set.tokenizer" in summary


def test_overwriting_is_opt_in(capsys: pytest.CaptureFixture[str]) -> None:
    assert tokenize("a.jsonl --train-vocab 257 --out set") == 0
    assert tokenize("d.txt --tokenizer set.tokenizer --out set") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert len(IndexedDataset("set")) == 2
    assert tokenize("d.txt --tokenizer set.tokenizer --out set --overwrite") == 0
    assert len(IndexedDataset("set")) == 1


def test_a_bad_line_leaves_no_output(small_tokenizer: Tokenizer, capsys: pytest.CaptureFixture[str]) -> None:
    small_tokenizer.save("vocabulary")
    Path("b.jsonl").write_text('{"body": "x"}\n{"body": "cu')
    assert tokenize("b.jsonl --text-key body --tokenizer vocabulary --out set") == 1
    assert "b.jsonl, line 2" in capsys.readouterr().err
    assert not list(Path().glob("set*"))
    assert tokenize("b.jsonl --text-key body --tokenizer vocabulary --out set --skip-bad") == 0
    assert "0 empty, 1 bad" in capsys.readouterr().out


def test_many_unknown_tokens_draw_a_warning(capsys: pytest.CaptureFixture[str]) -> None:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "</s>": 1}, "<unk>"))
    Tokenizer(backend, {"unk_token": "<unk>", "eos_token": "</s>"}).save("poor")
    assert tokenize("d.txt --tokenizer poor --out set") == 0
    output = capsys.readouterr()
    assert "50.00% unknown" in output.out
    assert "warning" in output.err


def test_help_needs_no_heavy_import() -> None:
    script = "import sys, mtnlg_data.cli; print(sorted({'numpy', 'tokenizers', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_crlf_in_a_vocabulary_changes_no_id(real_data: Path) -> None:
    for name, ending in (("lf", b"\n"), ("crlf", b"\r\n")):
        Path(name).mkdir()
        for file in ("vocab.json", "merges.txt"):
            content = (real_data / f"megatron-indexed/gpt2-tiny-{file}").read_bytes()
            Path(name, file).write_bytes(content.replace(b"\n", ending))
        Path(f"wordpiece-{name}").mkdir()
        words = b"[PAD] [UNK] [CLS] [SEP] [MASK] hello world "
        Path(f"wordpiece-{name}/vocab.txt").write_bytes(words.replace(b" ", ending))
    Path("d.txt").write_text("hello world")
    for name in ("lf", "crlf", "wordpiece-crlf"):
        assert tokenize(f"d.txt --tokenizer {name} --out {name}-set") == 0
    assert Path("lf-set.bin").read_bytes() == Path("crlf-set.bin").read_bytes()
    assert IndexedDataset("wordpiece-crlf-set").tokens.tolist() == [5, 6, 3]


def test_inspect_decodes_with_the_tokenizer_that_made_the_dataset(command, small_tokenizer: Tokenizer) -> None:
    small_tokenizer.save("vocabulary")
    Path("d.txt").write_text("red \x1b[31m" + " and so on" * 100 + " the end")
    assert tokenize("a.jsonl d.txt --tokenizer vocabulary --out set") == 0
    status, output = command("inspect set.idx")
    assert status == 0
    for expected in ("Documents  3", small_tokenizer.fingerprint, "b c<|endoftext|>", "red \\x1b[31m"):
        assert expected in output
    assert "the end" not in output
    assert "the end<|endoftext|>" in command("inspect set --documents 2")[1]
    assert "Choose from 0 to 2" in command("inspect set --documents 3")[1]
    assert "neither" in command("inspect d.txt")[1]
    Tokenizer.train_bpe(["other"], 257).save("set.tokenizer")
    assert "shown as ids" in command("inspect set")[1]
    assert "another tokenizer" in command("inspect set --tokenizer set.tokenizer")[1]


def test_a_folder_is_read_without_the_dataset_in_it(capsys: pytest.CaptureFixture[str]) -> None:
    Path("b.csv").write_text("id,text\n1,One\n2,Two\n")
    for flags in ("", "--overwrite"):
        assert tokenize(f". --train-vocab 257 --out set {flags}") == 0
        assert len(IndexedDataset("set")) == 5
        assert "keys that are not read: id;" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["set.bin", "set.meta.json", "set.idx", "set.tokenizer", "set.tokenizer/config.json"])
def test_overwriting_spares_what_is_no_dataset(name: str, capsys: pytest.CaptureFixture[str]) -> None:
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    assert tokenize("d.txt --train-vocab 257 --out set --overwrite") == 1
    assert f"{name} is no part of a dataset" in capsys.readouterr().err
    assert Path(name).read_text() == "mine"
