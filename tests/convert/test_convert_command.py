"""What only a real process shows: exit codes, imports, signals and memory."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys

import pytest

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import to_fields
from mtnlg.huggingface.names import tensor_mappings
from mtnlg_convert.conversion import convert
from support.megatron_files import inspected
from support.tiny import ROOT

pytestmark = pytest.mark.slow
TRAINED = ROOT / "tests" / "fixtures" / "checkpoint-v1"
MAIN = "from mtnlg_convert.cli import main; main()"
WITHOUT_TORCH = f"import sys; sys.modules['torch'] = None; {MAIN}"
STALLS_AT_EACH_CHUNK = f"""
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
from mtnlg.utils.progress import ProgressDisplay
ProgressDisplay.advance = lambda *_: (os.write(1, b"stalled\\n"), time.sleep(0.5))
{MAIN}
"""
# Unlike ru_maxrss, VmHWM does not start at the parent's size.
PEAK_GROWTH = """
import re, sys
from pathlib import Path
from mtnlg_convert.conversion import convert
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
convert(sys.argv[1], "warm-up")
baseline = peak()
convert("large", "sharded", tp=2)
convert("sharded", "exported", to="hf", dtype="fp16")
print(peak() - baseline)
"""


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def run(script, *arguments, **options):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--tp 0", 2, "--tp: expected a whole number of 1 or more"),
        ("--tp 3 --pp 3", 1, "use --tp 2 or less; pp=3 is more than the model's 2 layers"),
        ("--inspect --tp 2", 2, "--inspect writes nothing. Drop --tp and DEST"),
        ("--to hf --tp 2 --weights-only", 1, "Drop --tp and --weights-only"),
    ],
)
def test_wrong_flags_are_refused_without_importing_torch(tmp_path, flags, status, message):
    result = run(WITHOUT_TORCH, TRAINED, tmp_path / "out", *flags.split())
    assert result.returncode == status and message in result.stderr and "Traceback" not in result.stderr
    assert names_in(tmp_path) == []


def test_inspect_describes_a_checkpoint_and_fails_at_a_changed_byte(tmp_path, capsys):
    shard = shutil.copytree(TRAINED, tmp_path / "model") / "pp001-tp001.safetensors"
    status, lines = inspected(tmp_path / "model", capsys)
    assert (status, lines["Layout"], lines["Step"], lines["Format"]) == (0, "tp=2 pp=2", "7", "mtnlg, version 1")
    assert "layers=2" in lines["Model"] and "float32" in lines["Optimizer"] and "match" in lines["Checksums"]
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    status, lines = inspected(tmp_path / "model", capsys)
    assert status == 1 and "fails its checksum" in lines["error"] and "Checksums" not in lines


def test_a_terminal_gets_progress_and_paths_are_printed_as_they_are(tmp_path):
    terminal = os.environ | {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm"}
    result = run(MAIN, TRAINED, "[bold]out\x1b", "--tp", "2", cwd=tmp_path, env=terminal)
    assert result.returncode == 0 and "Converting" in result.stderr
    assert result.stdout.startswith(f"Wrote {tmp_path}/[bold]out\\x1b from {TRAINED}: tp=2 pp=1")


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_running_conversion_excludes_others_and_a_stopped_one_leaves_no_destination(tmp_path, stop, status):
    command = [sys.executable, "-c", STALLS_AT_EACH_CHUNK, TRAINED, tmp_path / "out", "--tp", "2", "--pp", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            with pytest.raises(MtnlgError, match="another conversion is writing"):
                convert(TRAINED, tmp_path / "out", overwrite=True)
            assert any((tmp_path / ".out.partial").glob("*.safetensors"))
            process.send_signal(stop)
            assert process.wait(60) == status and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert names_in(tmp_path) == ([".out.lease", ".out.lock", ".out.partial"] if stop == signal.SIGKILL else [])
    convert(TRAINED, tmp_path / "out", to="hf")
    assert names_in(tmp_path) == ["out"]
    assert names_in(tmp_path / "out") == ["config.json", "generation_config.json", "model.safetensors"]


def save_zeros(folder, config):
    """A Hugging Face model in a sparse file, which costs no memory or time to make."""
    header, end = {}, 0
    for part in tensor_mappings(config):
        start, end = end, end + 4 * math.prod(part.shape)
        header[part.key] = {"dtype": "F32", "shape": part.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(to_fields(config)))
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)


def test_transposing_tensors_of_over_256_mb_takes_less_memory_than_that(tmp_path):
    config = ModelConfig(family="gpt", layers=1, hidden=1024, heads=2, ffn=66_000, context=8, vocab=11)
    assert 4 * config.hidden * config.ffn > 256 * 2**20
    save_zeros(tmp_path / "large", config)
    result = run(PEAK_GROWTH, TRAINED, cwd=tmp_path)
    shutil.rmtree(tmp_path)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 224 * 2**20
