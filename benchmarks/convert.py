"""Conversion and checksum throughput, as a ratio to a plain copy of the same bytes in the same run.

Every job reads from the page cache. Those that write, the copy included, sync their output to the disk.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.utils.cli import positive_int, run_command
from mtnlg_convert.conversion import convert

COPY = "plain copy"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="openai-community/gpt2", help="any MODEL of mtnlg-convert (default: %(default)s)")
    add("--tp", type=positive_int, default=4, help="the sharded layout (default: %(default)s)")
    add("--pp", type=positive_int, default=2, help="default: %(default)s")
    add("--rounds", type=positive_int, default=5, help="default: %(default)s")
    add("--scratch", type=Path, help="a folder on the disk to measure (default: the system's temporary folder)")
    return parser.parse_args()


def copy_weights(source: Path, destination: Path) -> None:
    destination.mkdir()
    for path in source.glob("*.safetensors"):
        # Not shutil.copyfile: some file systems would share the blocks instead of writing them.
        with path.open("rb") as reader, (destination / path.name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, 1 << 20)
            writer.flush()
            os.fsync(writer.fileno())


def prepare_jobs(model: str, tp: int, pp: int, scratch: Path) -> dict[str, Callable[[Path], object]]:
    """Each job takes the folder that it may write."""
    sharded, exported = scratch / "sharded", scratch / "exported"
    convert(model, sharded, tp=tp, pp=pp, weights_only=True)
    convert(sharded, exported, to="hf")
    layout = f"tp={tp} pp={pp}"
    return {
        COPY: lambda out: copy_weights(sharded, out),
        f"Hugging Face to {layout}": lambda out: convert(exported, out, tp=tp, pp=pp),
        f"{layout} to tp=1 pp=1": lambda out: convert(sharded, out),
        f"{layout} to Hugging Face": lambda out: convert(sharded, out, to="hf"),
        "verify every checksum": lambda _: Checkpoint(sharded).verify(),
    }


def measure(jobs: dict[str, Callable[[Path], object]], rounds: int, out: Path) -> dict[str, list[float]]:
    """The jobs are interleaved, so that a change in the machine's load reaches them all."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job(out)
            seconds[name].append(time.perf_counter() - start)
            shutil.rmtree(out, ignore_errors=True)
    return seconds


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        scratch = Path(name)
        jobs = prepare_jobs(arguments.model, arguments.tp, arguments.pp, scratch)
        megabytes = sum(path.stat().st_size for path in (scratch / "sharded").glob("*.safetensors")) / 1e6
        seconds = measure(jobs, arguments.rounds, scratch / "out")
    print(f"{arguments.model}: {megabytes:,.0f} MB, median of {arguments.rounds} round(s)\n")
    print("| Job | MB/s | Speed / plain copy | Lowest to highest |\n|---|---|---|---|")
    for name, times in seconds.items():
        ratios = [copy / ours for copy, ours in zip(seconds[COPY], times, strict=True)]
        rate, ratio = megabytes / statistics.median(times), statistics.median(ratios)
        print(f"| {name} | {rate:,.0f} | {ratio:.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")


if __name__ == "__main__":
    run_command("benchmarks/convert.py", main)
