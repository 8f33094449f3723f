"""The `mtnlg-eval` command."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import Parser, positive_int, printable, run_command, unwind_on_termination, whole_number
from mtnlg.utils.files import user_path
from mtnlg_eval.tasks.base import Options
from mtnlg_eval.tasks.catalog import GROUPS, TASKS, find_tasks
from mtnlg_serve.flags import LOADING_FLAGS, add_loading_flags

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = vars(parser.parse_args(argv))
    if not given.keys() & {"model", "compare", "check"}:
        parser.error("name a MODEL_OR_URL to score, or results to --compare")
    if "compare" in given and (extra := sorted(given.keys() - {"compare", "plot"})):
        parser.error(f"--compare only reads results. Drop {', '.join(map(_flag, extra))}.")
    if "check" in given and (extra := sorted(given.keys() & {"out", "plot", "every_checkpoint"})):
        parser.error(f"--check scores nothing. Drop {', '.join(map(_flag, extra))}.")
    if "every_checkpoint" in given and "out" in given:
        parser.error("--every-checkpoint writes a file for each step in RUN/evaluations. Drop --out.")
    unwind_on_termination()
    run_command("mtnlg-eval", lambda: _run(given))


def _parser() -> Parser:
    others = [name for name in TASKS if name not in GROUPS["mt-nlg"]]
    parser = Parser(
        prog="mtnlg-eval",
        description="Score a model on MT-NLG's tasks, SQuAD, GLUE or your files. The same command resumes.",
        epilog="example: mtnlg-eval openai-community/gpt2 --tasks mt-nlg --shots 0 --limit 100",
        argument_default=argparse.SUPPRESS,
    )
    models = "a checkpoint, run folder, Hugging Face folder or hub name, or the address of mtnlg-serve"
    parser.add_argument("model", metavar="MODEL_OR_URL", nargs="?", help=models)
    count: dict[str, Any] = {"type": positive_int, "metavar": "N"}

    add = parser.add_argument_group("tasks").add_argument
    names = f"mt-nlg (the default: {', '.join(GROUPS['mt-nlg'])}), {', '.join(others)}, or a file of your own"
    add("--tasks", metavar="A,B", action="append", help=names)
    add("--shots", type=whole_number, metavar="N", help="solved examples before each item (default: 0)")
    add("--data", type=user_path, metavar="DIR", help="read the publishers' files from here (default: the hub)")
    add("--limit", **count, help="score a random sample of each task (default: all items)")
    add("--seed", type=whole_number, metavar="N", help=f"for the sample and the shots (default: {Options.seed})")
    add("--stride", **count, help="of wikitext-megatron's window (default: 32)")
    add("--check", action="store_true", help="only check the tasks and their data; needs no model")

    add = parser.add_argument_group("output").add_argument
    add("--out", type=user_path, metavar="FILE.json", help="write the results and each item's record as JSON")
    add("--every-checkpoint", action="store_true", help="score all of a run's checkpoints, into RUN/evaluations")
    add("--compare", type=user_path, metavar="FILE", nargs="+", help="score nothing; show these results side by side")
    formats = ", ".join(_PLOT_FORMATS)
    add("--plot", type=user_path, metavar="FILE", help=f"draw the scores across checkpoints ({formats})")

    add = parser.add_argument_group("model", "as for mtnlg-serve").add_argument
    add_loading_flags(add)
    add("--api-key", metavar="KEY", help="of the server at URL (default: $MTNLG_API_KEY)")
    add("--tokenizer", metavar="MODEL", help="for a file of chats at a URL: the served model's folder or hub name")
    return parser


def _run(given: dict[str, Any]) -> None:
    # Each import waits until it is needed, so that errors show at once.
    _check_flags(given)
    from mtnlg_eval.engines import is_url
    from mtnlg_eval.runs import read_columns, score_checkpoints, score_model
    from mtnlg_eval.table import changes_table, scores_table
    from mtnlg_eval.tasks.data import load_data

    if "compare" in given:
        columns = read_columns(given["compare"])
    else:
        names = [name.strip() for each in given.get("tasks", ["mt-nlg"]) for name in each.split(",") if name.strip()]
        tasks, model = find_tasks(names), given.get("model", "")
        options = Options(**{key: given[key] for key in ("shots", "limit", "seed", "stride") if key in given})
        settings = {key: given[key] for key in (*LOADING_FLAGS, "api_key", "tokenizer") if key in given}
        if not tasks:
            raise MtnlgError("--tasks names nothing. Give some, such as mt-nlg.")
        if options.stride and TASKS["wikitext-megatron"] not in tasks:
            raise MtnlgError("Only wikitext-megatron has a stride. Add that task, or drop --stride.")
        if options.shots and not any(task.takes_shots for task in tasks):
            raise MtnlgError("Perplexity, chats and classification take no shots. Drop --shots.")
        if "api_key" in given and not is_url(model):
            raise MtnlgError("Only a server needs a key. Give its URL, or drop --api-key.")
        if "tokenizer" in given and not is_url(model):
            raise MtnlgError("A local model has its own tokenizer. Give a server's URL, or drop --tokenizer.")
        if model and not is_url(model):
            _check_model(model, settings)
        loaded = load_data(tasks, given.get("data"), options.shots)
        if "check" in given:
            for task, data in loaded:
                print(printable("; ".join([f"{task.name}: {len(data.rows):,} rows in {data.source}", *data.caveats])))
            return
        if "every_checkpoint" in given:
            columns = score_checkpoints(user_path(model), settings, loaded, options)
        else:
            found = score_model(model, settings, loaded, options, given.get("out"))
            columns = {"Score": found}
            print(printable(f"{found.model.name}: {found.model.description}"), end="\n\n")
    print(scores_table(columns))
    if "compare" in given and (changes := changes_table(columns)):
        print(f"\n{changes}")
    if "plot" in given:
        from mtnlg_eval.plot import plot

        plot(columns, given["plot"])


def _check_flags(given: dict[str, Any]) -> None:
    if "plot" in given and given["plot"].suffix.lower() not in _PLOT_FORMATS:
        raise MtnlgError(f"--plot: end the file's name with one of {', '.join(_PLOT_FORMATS)}.")
    for module in ["lm_eval"] * ("compare" not in given) + ["matplotlib"] * ("plot" in given):
        if not find_spec(module):
            raise MtnlgError(
                f"{module} is not installed. Install mtnlg with its eval extra: pip install 'mtnlg[eval]'."
            )
    for key in sorted(given.keys() & {"out", "plot"}):
        folder = next(parent for parent in given[key].absolute().parents if parent.exists())
        if given[key].exists() and not given[key].is_file():
            raise MtnlgError(f"--{key}: {given[key]} is not a file. Name a file to write.")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise MtnlgError(f"--{key}: nothing can be written in {folder}. Choose another folder.")
        given[key].parent.mkdir(parents=True, exist_ok=True)
    if "out" in given:
        from mtnlg_eval.results import holds_other_data

        if holds_other_data(given["out"]):
            raise MtnlgError(f"--out: the results would replace the data in {given['out']}. Name another file.")
        if "plot" in given and given["plot"].resolve() == given["out"].resolve():
            raise MtnlgError("--plot would replace the results in --out. Name two files.")


def _check_model(model: str, settings: dict[str, Any]) -> None:
    from mtnlg.loader import find_model
    from mtnlg.utils import hub
    from mtnlg_serve.settings import read_settings

    read_settings(**settings)
    if re.fullmatch(r"[\w.-]+:[0-9]+(/.*)?", model) and not user_path(model).exists():
        raise MtnlgError(f"{model} does not exist. For a server, write http://{model}.")
    if user_path(model).exists() or not hub.looks_like_hub_name(model):  # A download waits until the data is found.
        find_model(model)


def _flag(key: str) -> str:
    return "MODEL_OR_URL" if key == "model" else f"--{key.replace('_', '-')}"
