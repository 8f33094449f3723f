"""The `mtnlg-data` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import Parser, positive_int, printable, run_command, whole_number
from mtnlg.utils.files import user_path


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    run_command("mtnlg-data", lambda: arguments.run(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="mtnlg-data", description="Prepare text for training.")
    commands = parser.add_subparsers(dest="command", required=True)
    tokenize = commands.add_parser(
        "tokenize",
        help="turn text into a .bin/.idx dataset",
        description="Turn text into a Megatron .bin/.idx dataset. A text file is one document. A record of JSON "
        "Lines, a JSON array, CSV, TSV or Parquet is a document or a fine-tuning example. Any may be gzip or zstd.",
        epilog="example: mtnlg-data tokenize web.jsonl.gz --tokenizer openai-community/gpt2 --out data/web",
    )
    tokenize.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a file, a folder or a glob")
    vocabulary = tokenize.add_mutually_exclusive_group(required=True)
    vocabulary.add_argument("--tokenizer", metavar="NAME", help="a hub name, a model or run folder, or tokenizer.json")
    vocabulary.add_argument(
        "--train-vocab", type=positive_int, metavar="N", help="train a BPE of N tokens, saved in PREFIX.tokenizer"
    )
    tokenize.add_argument("--out", required=True, metavar="PREFIX", help="writes PREFIX.bin, .idx and .meta.json")
    tokenize.add_argument("--text-key", metavar="KEY", help="the key or column to read (default: text)")
    tokenize.add_argument(
        "--messages-key", metavar="KEY", help="for fine-tuning: the key of each record's chat messages"
    )
    tokenize.add_argument("--prompt-key", metavar="KEY", help="for fine-tuning: the key of each record's prompt")
    tokenize.add_argument("--reply-key", metavar="KEY", help="for fine-tuning: the key of each record's reply")
    tokenize.add_argument("--skip-bad", action="store_true", help="count and leave out records that cannot be read")
    tokenize.add_argument("--overwrite", action="store_true", help="replace an existing dataset")
    tokenize.set_defaults(run=_tokenize)

    curate = commands.add_parser(
        "curate",
        help="turn a raw crawl into a clean, blended corpus",
        description="Clean, filter, deduplicate, decontaminate, tokenize and blend the sources in a YAML config. "
        "Running the same command again resumes a stopped job.",
        epilog="example: mtnlg-data curate examples/curate.yaml --out data/corpus",
    )
    curate.add_argument("config", type=Path, metavar="CONFIG")
    curate.add_argument("--out", metavar="FOLDER", help="in place of the config's out")
    curate.add_argument("--executor", choices=("local", "ray", "slurm"), help="in place of the config's executor")
    curate.add_argument("--workers", type=positive_int, metavar="N", help="in place of the config's workers")
    curate.add_argument("--skip-bad", action="store_true", help="count and leave out records that cannot be read")
    curate.add_argument("--overwrite", action="store_true", help="replace a corpus that was curated before")
    curate.set_defaults(run=_curate)

    inspect = commands.add_parser(
        "inspect",
        help="show a dataset's counts, tokenizer and documents",
        description="Show the counts, tokenizer and first documents of a .bin/.idx dataset or a curated folder.",
        epilog="example: mtnlg-data inspect data/web --documents 0 7",
    )
    inspect.add_argument("path", type=Path, metavar="PATH", help="a dataset's prefix, or a curated folder")
    inspect.add_argument("--tokenizer", metavar="NAME", help="decode with this, if none lies beside the dataset")
    inspect.add_argument(
        "--documents", type=whole_number, nargs="+", default=(), metavar="N", help="show these whole, from 0"
    )
    inspect.set_defaults(run=_inspect)
    return parser


def _curate(arguments: argparse.Namespace) -> None:
    from mtnlg_data.curation.config import read_config

    flags = {key: value for key in ("out", "executor", "workers", "skip_bad") if (value := getattr(arguments, key))}
    config = read_config(arguments.config, flags)
    try:
        from mtnlg_data.curation.driver import curate
    except ModuleNotFoundError as error:
        raise MtnlgError(f"Curation needs {error.name}. Install its extra: pip install '.[data]'") from error
    curate(config, arguments.overwrite)


def _inspect(arguments: argparse.Namespace) -> None:
    from mtnlg_data.inspection import inspect

    for line in inspect(user_path(arguments.path), arguments.tokenizer, arguments.documents):
        print(printable(line))


def _tokenize(arguments: argparse.Namespace) -> None:
    # Imported here so that --help is instant.
    from mtnlg.text.tokenizer import Tokenizer
    from mtnlg_data.conversations import Keys, open_reader
    from mtnlg_data.indexed_dataset import dataset_prefix
    from mtnlg_data.records.files import find_files
    from mtnlg_data.records.splits import left_out_note
    from mtnlg_data.tokenizing import unknown_warning, write_dataset

    if arguments.out.endswith("/") or user_path(arguments.out).is_dir():
        raise MtnlgError(f"--out names a folder. Give a prefix for the files, such as {Path(arguments.out, 'corpus')}.")
    prefix = dataset_prefix(user_path(arguments.out))
    vocabulary_folder = Path(f"{prefix}.tokenizer")
    files = _inputs(arguments, prefix, vocabulary_folder)
    left_out = [note for name in arguments.files for note in left_out_note(find_files(name), "train")]
    keys = Keys(arguments.text_key, arguments.messages_key, arguments.prompt_key, arguments.reply_key)
    documents = open_reader(files, keys, arguments.skip_bad)
    if arguments.train_vocab:
        print(f"Training a vocabulary of {arguments.train_vocab:,} tokens", file=sys.stderr)
        tokenizer = Tokenizer.train_bpe(chain.from_iterable(documents), arguments.train_vocab)
    else:
        tokenizer = Tokenizer.load(arguments.tokenizer)
    totals = write_dataset(documents, tokenizer, prefix)

    unknown_share = totals.unknown_tokens / totals.tokens
    summary = {
        "Dataset": f"{prefix} (.bin, .idx, .meta.json)",
        "Documents" if totals.reply_tokens is None else "Examples": f"{totals.documents:,}",
        "Tokens": f"{totals.tokens:,} ({unknown_share:.2%} unknown)",
        "Skipped": f"{documents.empty_documents:,} empty, {documents.bad_lines:,} bad",
    }
    if totals.reply_tokens is not None:
        summary["Replies"] = f"{totals.reply_tokens:,} tokens, which alone are scored"
    if len(documents.paths) > 1:
        summary["Files"] = f"{len(documents.paths):,}"
    if notes := documents.notes + left_out:
        summary["Notes"] = "; ".join(notes)
    if documents.first_bad_line:
        summary["First bad"] = documents.first_bad_line
    if arguments.train_vocab or not vocabulary_folder.exists():  # `inspect` decodes with it.
        tokenizer.save(vocabulary_folder)
    if arguments.train_vocab:
        shortfall = ", all that the text supports" if tokenizer.vocab_size < arguments.train_vocab else ""
        summary["Tokenizer"] = f"{vocabulary_folder} ({tokenizer.vocab_size:,} tokens{shortfall})"
    for label, value in summary.items():
        print(printable(f"{label:<11}{value}"))
    if warning := unknown_warning(unknown_share):
        print(f"mtnlg-data: warning: {unknown_share:.2%} of the tokens are unknown{warning}", file=sys.stderr)


def _inputs(arguments: argparse.Namespace, prefix: Path, vocabulary_folder: Path) -> list[Path]:
    """The files to read, once it is sure that writing harms nothing but a dataset that may be overwritten."""
    from mtnlg_data.indexed_dataset import dataset_files
    from mtnlg_data.records.files import find_files

    tokens, sidecar, index = outputs = dataset_files(prefix)
    for output in (*outputs, *([vocabulary_folder] if arguments.train_vocab else [])):
        if output.exists() and not arguments.overwrite:
            raise MtnlgError(f"{output} already exists. Choose another --out, or pass --overwrite.")
    is_dataset = b"MMIDIDX" in _start_of(index) or b'"tokenizer_fingerprint"' in _start_of(sidecar)
    foreign = [output for output in (tokens, sidecar, index) if output.exists() and not is_dataset]
    if arguments.train_vocab and vocabulary_folder.exists():
        held = vocabulary_folder.iterdir() if vocabulary_folder.is_dir() else [vocabulary_folder]
        foreign += [path for path in held if path.name not in ("tokenizer.json", "tokenizer_config.json")]
    if foreign:
        raise MtnlgError(f"{foreign[0]} is no part of a dataset, so --overwrite leaves it. Choose another --out.")
    own = {path.resolve() for path in (*outputs, Path(f"{tokens}.partial"), vocabulary_folder)}
    found = [file for name in arguments.files for file in find_files(name, "train")]
    if not (files := [file for file in found if not own & {file.resolve(), file.resolve().parent}]):
        raise MtnlgError(f"{found[0]} is one of the files that --out names. Choose another --out.")
    return files


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(100)
