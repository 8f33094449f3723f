"""A soak test of a tensor-parallel server. It exits with 1 unless replies stay correct and memory stays flat."""

from __future__ import annotations

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from mtnlg.utils.cli import positive_int, run_command
from soaking.load import answers_alone, soak
from soaking.mix import Mix
from soaking.model import save_random_chat_model
from soaking.server import serving
from soaking.verdict import judge

_MOST_DETAILS = 5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="example: soak.py openai-community/gpt2 --server-flags '--quantize int8'"
    )
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="(default: a tiny chat model with random weights)")
    add("--requests", type=positive_int, default=5000, metavar="N", help="at least 100 (default: 5000)")
    add("--clients", type=positive_int, default=64, metavar="N", help="(default: 64)")
    add("--distinct", type=positive_int, default=1000, metavar="N", help="good requests, then repeats (default: 1000)")
    add("--cache-tokens", type=positive_int, default=1024, metavar="N", help="(default: 1024)")
    add("--growth", type=float, default=4, metavar="MIB", help="that one process's memory may show (default: 4)")
    add("--seed", type=int, default=0, help="of the requests (default: 0)")
    add("--server-flags", type=shlex.split, default=[], metavar="'FLAGS'", help="more for mtnlg-serve")
    arguments = parser.parse_args()
    if arguments.requests < 100:
        parser.error("--requests: fewer than 100 show nothing")
    with tempfile.TemporaryDirectory() as scratch:
        run_command("soak.py", lambda: _run(arguments, Path(scratch)))


def _run(arguments: argparse.Namespace, scratch: Path) -> None:
    if (model := arguments.model) is None:
        save_random_chat_model(scratch)
        model = str(scratch)
    flags = ["--tp", "2", "--cache-tokens", str(arguments.cache_tokens), *arguments.server_flags]
    with serving(model, flags) as server:
        mix = Mix(arguments.seed, server.info.context, server.info.has_chat_template)
        jobs = mix.sample(arguments.requests, arguments.distinct)
        print(f"{len(jobs):,} requests from {arguments.clients} clients, with {' '.join(flags)}", flush=True)
        record = soak(server, jobs, arguments.clients)
    print("Each good request alone, on a new server with no prefix cache or speculation", flush=True)
    with serving(model, [*flags, "--no-prefix-cache", "--no-speculate"]) as server:
        alone = answers_alone(server, jobs)
    checks = list(judge(record, alone, arguments.growth))
    for check in checks:
        print(f"{'ok' if check.passed else 'FAILED':7}{check.name:19}{check.finding}")
        for detail in check.details[:_MOST_DETAILS]:
            print(f"    {detail}")
    if not all(check.passed for check in checks):
        sys.exit(1)


if __name__ == "__main__":
    main()
