"""The curation driver: runs a job's phases, takes the corpus-wide decisions between them, and publishes the corpus."""

from __future__ import annotations

import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import atomic_write, read_json_object, staging_folder, user_path
from mtnlg.utils.locks import locked
from mtnlg.utils.progress import ProgressDisplay
from mtnlg_data.curation.config import Config
from mtnlg_data.curation.executors.local import Runner, local_runner
from mtnlg_data.curation.executors.ray import ray_runner
from mtnlg_data.curation.executors.slurm import slurm_runner
from mtnlg_data.curation.filters import decontamination, dedup
from mtnlg_data.curation.filters.quality import CLASSIFIER
from mtnlg_data.curation.job import COMMON, EXACT, NGRAMS, PLAN, SHARD_STARTS, SHARDS, SURVIVORS, Job
from mtnlg_data.curation.planning import Inputs
from mtnlg_data.curation.publishing import finish_publishing, publish_corpus, require_room
from mtnlg_data.curation.report import REPORT, add_blend, make_report
from mtnlg_data.curation.report_views import PAGE, page, print_report
from mtnlg_data.curation.shards import map_array, write_array, write_json
from mtnlg_data.curation.work import PhaseStep
from mtnlg_data.manifest import MANIFEST, TOKENIZER_FOLDER, Manifest, Member
from mtnlg_data.tokenizing import Encoder

_RUNNERS = {"local": local_runner, "ray": ray_runner, "slurm": slurm_runner}
_PHASE_NAMES = {
    "read": "Reading",
    "filter": "Filtering",
    "compare": "Deduplicating",
    "write": "Writing",
    "merge": "Merging",
}
_SECONDS_BETWEEN_COUNTS = 1


def curate(config: Config, overwrite: bool = False) -> None:
    out = user_path(config.out).resolve()
    with _work_folder(out) as work:
        finish_publishing(out, work)
        inputs = Inputs(config, out)
        report = _finished_report(out, inputs.fingerprint, overwrite)
        if report:
            print(f"{config.out} is already curated from these files and settings", file=sys.stderr)
            _write_blend(out, report, config)
        else:
            require_room(out, config)
            with _RUNNERS[config.executor](config) as runner:
                job = _open_job(work, inputs, staging_folder(out))
                if inputs.tokenizer:
                    job.encoder = Encoder(inputs.tokenizer)  # Local workers inherit it, and need not load their own.
                _run_phases(job, runner)
            report = make_report(job, inputs.fingerprint)
            _write_blend(job.staging, report, config)
            if config.tokenizer:
                shutil.copytree(job.folder / TOKENIZER_FOLDER, job.staging / TOKENIZER_FOLDER, dirs_exist_ok=True)
            if config.quality:
                shutil.copyfile(job.folder / CLASSIFIER, job.staging / CLASSIFIER)
            for partial in job.staging.glob(".*.partial"):
                partial.unlink()
            publish_corpus(out, config, work)
        # A stopped --overwrite may have left staging.
        for folder in (staging_folder(out), work):
            shutil.rmtree(folder, ignore_errors=True)
    print_report(report)
    print(f"\nCorpus  {config.out}, which a recipe can name as its data\nReport  {Path(config.out, PAGE)}")


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    work = out.with_name(f".{out.name}.work")
    with locked(out, f"Another process is curating {out}. Wait for it, or choose another --out."):
        work.mkdir(exist_ok=True)
        try:
            yield work
        finally:
            if not any(work.glob(f"*/{PLAN}")):  # There is nothing to resume.
                shutil.rmtree(work, ignore_errors=True)


def _finished_report(out: Path, fingerprint: str, overwrite: bool) -> dict[str, Any] | None:
    """The report of the same corpus, if `out` holds it already."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    if not ((out / REPORT).is_file() and (out / MANIFEST).is_file()):
        raise MtnlgError(f"{out} exists, and is not a curated corpus. Choose another --out.")
    if overwrite:
        return None
    report = read_json_object(out / REPORT)
    if (report.get("version"), report.get("fingerprint")) != (1, fingerprint):
        raise MtnlgError(f"{out} was curated from other files or settings. Choose another --out, or pass --overwrite.")
    return report


def _open_job(work: Path, inputs: Inputs, staging: Path) -> Job:
    folder = work / inputs.fingerprint
    with suppress(FileNotFoundError):
        job = Job(folder)
        if (job.staging, job.plan["working_folder"]) == (staging, str(Path.cwd())) and staging.exists():
            print("Carrying on from where the last run stopped", file=sys.stderr)
            return job
    if any(work.glob(f"*/{PLAN}")):
        print("Starting again, as the files or settings have changed since the last run", file=sys.stderr)
    for stale in (staging, *work.glob("*/")):  # Staging goes first, so a half-removed job is never resumed.
        shutil.rmtree(stale, ignore_errors=True)
    folder.mkdir()
    inputs.start_job(folder, staging)
    staging.mkdir()
    return Job(folder)


def _run_phases(job: Job, runner: Runner) -> None:
    config, reads = job.config, job.plan["reads"]
    _run(job, runner, "read", len(reads))
    shards = [
        {"source": read["source"], "item": item, "part": part}
        for item, read in enumerate(reads)
        for part in range(job.result("read", item)["parts"])
    ]
    write_json(job.folder / SHARDS, {"shards": shards})
    _run(job, runner, "filter", len(shards))
    for text in job.folder.glob("read/*.text"):
        text.unlink()
    counts = [job.result("filter", shard)["documents"] for shard in range(len(shards))]
    write_array(job.folder / SHARD_STARTS, np.cumsum([0, *counts]))
    keys = 1 + config.near_duplicates.bands if config.near_duplicates else int(config.exact_duplicates)
    _run(job, runner, "compare", keys)
    if not (job.folder / SURVIVORS).exists():
        _choose_survivors(job, keys)
    _run(job, runner, "write", len(shards))
    _run(job, runner, "merge", len(config.sources))


def _run(job: Job, runner: Runner, phase: str, count: int) -> None:
    if not (items := job.pending(phase, count)):
        return
    logs = job.folder / "logs" / phase / secrets.token_hex(4)
    for folder in (logs, job.folder / phase, job.folder / "failures"):
        folder.mkdir(parents=True, exist_ok=True)
    for leftover in (*job.failures(), *(job.folder / phase).glob(".*.partial")):
        leftover.unlink(missing_ok=True)
    with _showing_progress(job, phase, count):
        runner(PhaseStep(job, phase, items), logs)
    if items := job.pending(phase, count):
        if failures := job.failures():
            raise MtnlgError(failures[0].read_text(encoding="utf-8"))
        raise MtnlgError(
            f"{_PHASE_NAMES[phase]}: {len(items):,} of {count:,} items did not finish. Their tasks may have run out of "
            f"time or memory; the logs are in {logs}. Run the same command to carry on."
        )


@contextmanager
def _showing_progress(job: Job, phase: str, count: int) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        with ProgressDisplay() as progress:
            task = progress.add_task(_PHASE_NAMES[phase], total=count)
            while not ended.wait(_SECONDS_BETWEEN_COUNTS):
                progress.update(task, completed=count - len(job.pending(phase, count)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _choose_survivors(job: Job, keys: int) -> None:
    """Which of each set of duplicates survives, and which n-grams are too common among the survivors to be cut."""
    firsts = job.array(SHARD_STARTS)
    survivors = np.arange(firsts[-1])

    def join(items: range) -> np.ndarray:
        dedup.join(survivors, (map_array(job.file("compare", item, "npy")) for item in items))
        return survivors != np.arange(len(survivors))

    write_array(job.folder / EXACT, join(range(int(job.config.exact_duplicates))))
    duplicates = join(range(1, keys))
    if settings := job.config.decontaminate:
        counts = np.zeros(job.array(NGRAMS).shape[1], np.int64)
        for shard, first in enumerate(firsts[:-1]):
            matches = map_array(job.file("filter", shard, "matches.npy"))
            decontamination.count_documents(matches[~duplicates[first + matches["document"]]], counts)
        write_array(job.folder / COMMON, counts >= (settings.common or np.inf))
    write_array(job.folder / SURVIVORS, survivors)


def _write_blend(folder: Path, report: dict[str, Any], config: Config) -> None:
    add_blend(report, config)
    members = [Member(name=item["name"], weight=item["weight"]) for item in report["sources"] if item["documents"]]
    if not any(member.weight for member in members):
        print_report(report)
        raise MtnlgError("No document with a weight is left, so no corpus was written. The report above shows why.")
    write_json(folder / REPORT, report)
    with atomic_write(folder / PAGE) as file:
        file.write(page(report).encode())
    write_json(folder / MANIFEST, Manifest(tokenized=bool(config.tokenizer), sources=members).model_dump())
