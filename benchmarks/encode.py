"""BERT's speed on mtnlg, ONNX Runtime and OpenVINO, interleaved in one run.

The table goes to standard output, progress to standard error.
Install the peers first with benchmarks/setup_peers.sh --encoders.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from encbench.race import Race, render, time_calls
from encbench.sentences import of_length, read_sentences
from encbench.settings import GLUE_VARIABLE, LENGTH, MIXED, PRECISIONS, REFERENCE, SINGLE, Contender, contenders
from genbench import machine
from genbench.paths import REPO
from genbench.settings import OURS
from genbench.workers import EngineError, Worker
from mtnlg.utils.cli import positive_int

SINGLE_CALLS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("--model", default="google-bert/bert-base-uncased", help="a BERT's hub name or folder (default: %(default)s)")
    add("--precision", action="append", choices=PRECISIONS, help="repeatable (default: all)")
    add("--glue", type=Path, default=REPO.parent / "shared/data/glue", metavar="DIR", help="holds SST-2, MRPC and RTE")
    add("--sentences", type=positive_int, default=32, help="in the mixed batch (default: %(default)s)")
    add("--rounds", type=positive_int, default=7, help="default: %(default)s")
    add("--threads", type=positive_int, default=cores, help="for each engine (default: %(default)s)")
    add("--prepare", action="store_true", help="only convert the model, and see that every engine starts")
    add("--ours", action="store_true", help="leave out the peers")
    args = parser.parse_args()
    if not all((args.glue / "MRPC" / f"{split}.tsv").is_file() for split in ("dev", "train")):
        parser.error(f"{args.glue} has no MRPC/dev.tsv and MRPC/train.tsv. Name GLUE's folder with --glue")
    return args


def prepare(model: str, threads: int, entrants: list[Contender], text: list[int]) -> bool:
    """Whether every engine started. Each converts the model when it first does."""
    all_started = True
    for setting in (REFERENCE, *(each.setting for each in entrants)):
        try:
            with closing(Worker(setting, model, threads)) as worker:
                worker.receive()
                arithmetic = time_calls(worker, [[text]], LENGTH, wake=False)["arithmetic"]
            print(f"{setting.name}: ready {arithmetic}".rstrip(), flush=True)
        except EngineError as error:
            print(f"{setting.name} failed: {error}", flush=True)
            all_started = False
    return all_started


def main() -> int:
    args = parse_arguments()
    os.environ |= {GLUE_VARIABLE: str(args.glue.resolve()), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    sentences = read_sentences(args.model, args.glue, "dev")
    batch = sentences[: args.sentences]
    calls = {SINGLE: [[text] for text in of_length(sentences, LENGTH, SINGLE_CALLS)], MIXED: [batch]}
    entrants = [each for precision in args.precision or PRECISIONS for each in contenders(precision)]
    entrants = [each for each in entrants if each.setting.engine == OURS or not args.ours]
    if args.prepare:
        return int(not prepare(args.model, args.threads, entrants, calls[SINGLE][0][0]))
    race = Race(args.model, args.threads, calls, lambda message: print(time.strftime("%T"), message, file=sys.stderr))
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions().items())
    lengths = list(map(len, batch))
    print(f"{args.model} on {args.threads} threads of {machine.describe_cpu()}; {versions}.")
    print(f"Mixed: {len(batch)} sentences of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all.\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        race.run(entrants, args.rounds)
    finally:
        print(render(race.entries))  # After an interruption too, with what there is.
    return int(any(entry.failure for entry in race.entries if entry.engine == OURS))


if __name__ == "__main__":
    sys.exit(main())
