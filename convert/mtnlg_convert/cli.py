"""The `mtnlg-convert` command."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from mtnlg.command import positive_int, printable, run_command


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup's choice stands.
            signal.signal(stop, lambda number, _: sys.exit(128 + number))  # Unwinding removes the unfinished output.
    run_command("mtnlg-convert", lambda: _run(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtnlg-convert",
        description="Reshard a model, or convert it for transformers or TensorRT, a few megabytes at a time.",
        epilog="example: mtnlg-convert runs/small export/small --to hf --dtype bf16",
    )
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, run folder, Hugging Face folder or hub name")
    parser.add_argument("destination", metavar="DEST", help="the folder to make; it appears only when whole")
    formats = ["mtnlg", "hf", "tensorrt"]
    parser.add_argument("--to", choices=formats, default="mtnlg", help="the format of DEST (default: mtnlg)")
    parser.add_argument("--tp", type=positive_int, metavar="N", help="tensor-parallel size (default: 1)")
    parser.add_argument("--pp", type=positive_int, metavar="N", help="pipeline-parallel size (default: 1)")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], help="the weights' type (default: as stored)")
    parser.add_argument("--weights-only", action="store_true", help="drop the optimizer state and training position")
    parser.add_argument("--overwrite", action="store_true", help="replace DEST if it is a model or an empty folder")
    tensorrt = parser.add_argument_group("with --to tensorrt")
    tensorrt.add_argument("--quantize", choices=["int8", "int4"], help="the type of the matrices in the engines")
    tensorrt.add_argument(
        "--engines-for",
        metavar="sm_NN",
        help="build with tensorrt-rtx for this GPU, which need not be present (default: this machine's GPU, if any)",
    )
    return parser


def _run(arguments: argparse.Namespace) -> None:
    from mtnlg_convert.conversion import convert  # Imported here so that --help is instant.

    print(printable(convert(**vars(arguments))))
