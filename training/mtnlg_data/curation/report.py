"""report.json: what each stage kept of each source, samples of the rest, and the blend."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np

from mtnlg_data.curation.config import STAGES, Config
from mtnlg_data.curation.job import SHARD_STARTS, Job
from mtnlg_data.curation.shards import read_documents
from mtnlg_data.curation.stats import StageStats, total

REPORT = "report.json"
SKIPPED = ("empty", "bad", "other")


def make_report(job: Job, fingerprint: str) -> dict[str, Any]:
    metadata = job.classifier.metadata if job.config.quality else None
    return {
        "version": 1,
        "fingerprint": fingerprint,
        "unit": "tokens" if job.config.tokenizer else "characters",
        "classifier": metadata and metadata.model_dump(include={"auc", "good", "bad"}),
        "sources": [_source(job, number) for number in range(len(job.config.sources))],
    }


def add_blend(report: dict[str, Any], config: Config) -> None:
    """Adds weights and epochs, which can change without the corpus being curated again."""
    sources = report["sources"]
    for source, given in zip(sources, config.sources, strict=True):
        source["weight"] = source["size"] if given.weight is None or not source["size"] else given.weight
    weights = sum(source["weight"] for source in sources)
    report["training_size"] = config.training_tokens or sum(source["size"] for source in sources)
    for source in sources:
        source["share"] = source["weight"] and source["weight"] / weights
        source["epochs"] = source["share"] and source["share"] * report["training_size"] / source["size"]


def _source(job: Job, number: int) -> dict[str, Any]:
    source, shards = job.config.sources[number], job.shards_of(number)
    reads = [job.result("read", item) for item, read in enumerate(job.plan["reads"]) if read["source"] == number]
    written = [job.result("write", shard) for shard in shards]
    entries = total(result["ledger"] for result in (*reads, *(job.result("filter", n) for n in shards), *written))
    final = {key: sum(result[key] for result in written) for key in ("documents", "size")}
    # Only the final text and what was lost on the way have been tokenized, so the counts are worked backwards.
    stages, kept = [], final
    for stage in reversed(STAGES):
        if stage in entries or (stage != "extract" and job.config.applies(stage, source)):
            entry = entries.get(stage, StageStats())
            stages.append({"stage": stage, **kept, "affected": entry.affected})
            kept = {"documents": kept["documents"] + entry.documents, "size": kept["size"] + entry.size}
    return {
        "name": source.name,
        **final,
        **({"unknown_tokens": sum(result["unknown"] for result in written)} if job.config.tokenizer else {}),
        "stages": [{"stage": "read", **kept, "affected": 0}, *reversed(stages)],
        "skipped": {kind: entries.get(kind, StageStats()).affected for kind in SKIPPED},
        "samples": {
            stage: [_explained(job, sample) for sample in entries[stage].samples]
            for stage in (*SKIPPED, *STAGES)
            if stage in entries
        },
    }


def _explained(job: Job, sample: dict[str, Any]) -> dict[str, Any]:
    if "survivor" in sample:
        survivor, firsts = sample.pop("survivor"), job.array(SHARD_STARTS)
        shard = int(np.searchsorted(firsts, survivor, "right")) - 1
        documents = read_documents(job.file("filter", shard, "text"))
        sample["why"] += f" {next(islice(documents, survivor - firsts[shard], None)).id}"
    return sample
