"""Generation speed and perplexity of mtnlg and its peers, interleaved in one run.

Tables go to standard output, progress to standard error. Install the peers first with benchmarks/setup_peers.sh.
"""

import argparse
import os
import sys
import time
from contextlib import closing
from pathlib import Path

from genbench import gpu, machine, quality, report
from genbench.paths import REPO, model_config, model_context
from genbench.results import Row, Run, Table
from genbench.roofline import Shape
from genbench.settings import (
    GPU_PEERS,
    GPU_REFERENCE,
    OUR_PYTHON,
    OURS,
    PEERS,
    PRECISIONS,
    REFERENCE,
    Setting,
    gpu_peer_settings,
    our_settings,
    peer_settings,
)
from genbench.speed import Race
from genbench.workers import EngineError, Workers
from genbench.workloads import ALL_WORKLOADS, Workload
from mtnlg.utils.cli import positive_int

MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
WIKITEXT = REPO.parent / "shared" / "data" / "wikitext-103" / "wiki.test.raw.gz"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", action="append", help=f"hub name or Hugging Face folder; repeatable (default: {', '.join(MODELS)})")
    add("--precision", action="append", choices=PRECISIONS, help="repeatable (default: all)")
    add("--peers", nargs="*", choices=[*PEERS, "vllm"], help="with no names, run only mtnlg (default: all)")
    add(
        "--workloads", nargs="+", choices=list(ALL_WORKLOADS), default=list(ALL_WORKLOADS), help="default: all that fit"
    )
    add("--rounds", type=positive_int, default=3, help="default: %(default)s")
    add(
        "--threads",
        type=positive_int,
        default=len(os.sched_getaffinity(0)),
        help="for each engine (default: %(default)s)",
    )
    add("--kernels", metavar="VARIANT", help="force one of our kernel variants, such as avx2")
    add("--gpu", action="store_true", help="measure the cuda back end, beside transformers and vLLM if it is installed")
    add("--vllm-python", type=Path, default=OUR_PYTHON, metavar="FILE", help="where vLLM is (default: this Python)")
    add("--all", action="store_true", help="run and score every setting in full, however slow")
    add("--json", type=Path, metavar="OUT", help="save the results here as they come")
    add("--report", type=Path, nargs="+", metavar="FILE.json", help="print saved results instead of measuring")
    add("--text", type=Path, default=WIKITEXT, metavar="FILE", help="text for perplexity, plain or .gz")
    add("--quality-tokens", type=positive_int, default=4096, metavar="N", help="how much of it (default: %(default)s)")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--no-quality", action="store_true", help="measure only speed")
    only.add_argument("--quality-only", action="store_true", help="measure only perplexity")
    only.add_argument(
        "--prepare", action="store_true", help="only convert the models, and see that every engine starts"
    )
    args = parser.parse_args()
    if unfit := set(args.peers or ()) - set(GPU_PEERS if args.gpu else PEERS):
        parser.error(f"{', '.join(sorted(unfit))} cannot be measured {'with' if args.gpu else 'without'} --gpu")
    if args.gpu and args.kernels:
        parser.error("--kernels is for the cpu back end, not for --gpu")
    if args.vllm_python != OUR_PYTHON and not (args.gpu and args.vllm_python.is_file()):
        parser.error("--vllm-python needs --gpu, and the path of a Python")
    return args


def settings_of(precision: str, args: argparse.Namespace) -> list[Setting]:
    peers = gpu_peer_settings(args.peers, args.vllm_python) if args.gpu else peer_settings(precision, args.peers)
    return [*our_settings(precision, args.kernels, args.gpu), *peers]


def prepare(model: str, args: argparse.Namespace) -> bool:
    """Whether every engine started. Each converts the model when it first does."""
    settings = {each.name: each for precision in args.precision or PRECISIONS for each in settings_of(precision, args)}
    all_started = True
    with closing(Workers(model, Shape.from_config(model_config(model)), args.threads)) as workers:
        for name, setting in settings.items():
            try:
                workers.seconds(setting, Workload(1, 32, 2), "prepare")
                print(f"{model}, {name}: ready", flush=True)
            except EngineError as error:
                print(f"{model}, {name} failed: {error}", flush=True)
                all_started = False
            workers.unload(setting)
    return all_started


def measure(run: Run, model: str, precision: str, args: argparse.Namespace) -> None:
    def save() -> None:
        if args.json:
            run.save(args.json)

    def progress(message: str) -> None:
        print(f"{time.strftime('%T')} {model} {precision}: {message}", file=sys.stderr)
        save()

    shape, context = Shape.from_config(model_config(model)), model_context(model)
    workloads = [] if args.quality_only else [name for name in args.workloads if ALL_WORKLOADS[name].context <= context]
    if not args.quality_only and (unfit := [name for name in args.workloads if name not in workloads]):
        progress(f"its context of {context:,} tokens is too short for {' and '.join(unfit)}")
    settings = [
        setting
        for setting in settings_of(precision, args)
        if set(setting.workloads) & set(workloads) or not (args.no_quality or setting.quality_variant)
    ]
    if not settings:
        return
    table = Table(model, precision, shape, workloads, [Row(setting.engine, setting.name) for setting in settings])
    if workloads:
        # Noise can only lower a peak, so keep the highest that the run has seen.
        peaks = gpu.measure_peaks() if args.gpu else machine.measure_peaks(args.threads)
        run.peaks = {name: max(peak, run.peaks.get(name, 0)) for name, peak in peaks.items()}
    run.tables.append(table)
    save()
    with closing(Workers(model, shape, args.threads)) as workers:
        if workloads:
            race = Race(table, settings, workers, args.all, progress)
            race.probe(run.peaks)
            for number in range(1, args.rounds + 1):
                race.round(number)
        if args.no_quality:
            table.quality_note = "Perplexity was skipped: --no-quality."
        elif not args.text.is_file():
            table.quality_note = f"Perplexity was skipped: there is no {args.text}; name a text with --text."
        elif not (windows := quality.read_windows(model, args.text, args.quality_tokens, quality.WINDOW)):
            table.quality_note = "Perplexity was skipped: it needs at least 2 tokens."
        else:
            tokens = sum(map(len, windows))
            table.quality_note = f"Perplexity is on {tokens:,} tokens of {args.text.name}, {quality.WINDOW} a window."
            has_long = min(context, tokens) >= quality.LONG_WINDOW
            long_windows = quality.read_windows(model, args.text, tokens, quality.LONG_WINDOW) if has_long else []
            reference = GPU_REFERENCE if args.gpu else REFERENCE
            scorer = quality.Scorer(workers, windows, long_windows, run.versions, progress, reference)
            scorer.score(table, settings, args.all)
    save()


def main() -> int:
    args = parse_arguments()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if args.report:
        print("\n\n".join(report.render(Run.load(path)) for path in args.report))
        return 0
    run = Run(time.strftime("%F"), machine.describe_cpu(), args.threads, machine.versions())
    if args.gpu:
        if not (name := gpu.name()):
            print("Skipped: --gpu needs an NVIDIA GPU, and torch finds none.")
            return 0
        run.cpu, run.versions = f"{name}, {run.cpu}", {OURS: run.versions[OURS], **gpu.versions(args.vllm_python)}
        if args.peers is None and "vllm" not in run.versions:
            print("vLLM is left out: it is not installed. See --vllm-python.", file=sys.stderr)
            args.peers = ["transformers"]
    if args.peers is None:
        args.peers = list(GPU_PEERS if args.gpu else PEERS)
    if args.prepare:
        return int(False in [prepare(model, args) for model in args.model or MODELS])
    try:
        for model in args.model or MODELS:
            for precision in args.precision or PRECISIONS:
                measure(run, model, precision, args)
    finally:
        print(report.render(run))  # After an interruption too, with what there is.
    return int(any(row.failure or row.quality_failure for table in run.tables for row in table.all_ours))


if __name__ == "__main__":
    sys.exit(main())
