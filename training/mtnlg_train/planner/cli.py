"""The `mtnlg-plan` command."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence

from mtnlg.utils.cli import Parser, positive_int, printable, run_command
from mtnlg_train.planner.hardware import EXAMPLE, GPUS, find_gpu


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    run_command("mtnlg-plan", lambda: _run(arguments))


def _parser() -> Parser:
    parser = Parser(
        prog="mtnlg-plan",
        description="Predict the memory and the time of training, and rank the layouts that fit. Nothing is allocated.",
        epilog="example: mtnlg-plan mt-nlg-530b --gpus 2240 --gpu a100-80gb",
    )
    add = parser.add_argument
    add("name", metavar="MODEL_OR_RECIPE", help="a recipe, a preset, a checkpoint, a Hugging Face folder or a hub name")
    add(
        "overrides", metavar="key=value", nargs="*", default=[], help="sets a recipe's key, which the search then keeps"
    )
    add("--gpus", type=positive_int, metavar="N", required=True, help="how many GPUs, or CPU ranks")
    known = f"{', '.join(GPUS)}, cpu, or a description such as {EXAMPLE}"
    add("--gpu", default="a100-80gb", metavar="NAME", help=f"{known} (default: a100-80gb)")
    for size, meaning in (("tp", "tensor"), ("pp", "pipeline"), ("dp", "data")):
        add(f"--{size}", type=positive_int, metavar="N", help=f"keeps to this {meaning}-parallel size")
    add("--json", action="store_true", help="print the whole plan as JSON")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    # Imported here so that --help is instant.
    from mtnlg_train.planner.display import plan_text
    from mtnlg_train.planner.plan import make_plan
    from mtnlg_train.planner.request import read_request

    gpu = None if arguments.gpu.lower() == "cpu" else find_gpu(arguments.gpu)
    sizes = [f"{name}={size}" for name in ("tp", "pp", "dp") if (size := getattr(arguments, name))]
    request = read_request(arguments.name, [*arguments.overrides, *sizes], gpu, arguments.gpus)
    plan = make_plan(request, gpu, arguments.gpus)
    print(json.dumps(plan, indent=2) if arguments.json else printable(plan_text(plan)))
