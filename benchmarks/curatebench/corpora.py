"""Test corpora made from the public samples, and a way to curate them."""

import gzip
import io
import json
import random
import re
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from mtnlg_data.curation.config import Config
from mtnlg_data.curation.driver import curate

WEB, LAMBADA, BOOLQ = "openwebtext/openwebtext-1000.jsonl.gz", "lambada/lambada_test.jsonl.gz", "boolq/dev.jsonl.gz"
QUALITY = "dclm-quality/majority_data.jsonl.gz"


def records(path: Path) -> list[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return [json.loads(line) for line in file]


def texts(path: Path, key: str = "text") -> list[str]:
    return [record[key] for record in records(path)]


def write_texts(path: Path, documents: Iterable[str]) -> str:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
    return str(path)


def quality_samples(data: Path, folder: Path) -> dict[str, str]:
    rows = records(data / QUALITY)
    return {
        key: write_texts(folder / f"{key}.jsonl", (row["text"] for row in rows if row["label"] == label))
        for key, label in (("good", 1), ("bad", 0))
    }


def natural(data: Path) -> list[str]:
    """Web pages, encyclopedia passages and news. Nothing is repeated, which would flatter a cache of words."""
    others = [*texts(data / BOOLQ, "passage"), *texts(data / "cnn_dailymail/test_sample.jsonl", "article")]
    return list(dict.fromkeys([*texts(data / WEB), *texts(data / QUALITY), *others]))


def remixed(data: Path, size: int) -> Iterator[str]:
    """About `size` bytes of documents that are no copies of each other: the web pages' sentences, drawn at random."""
    pages = [re.findall(r".+?(?:[.!?]\s+|$)", text + "\n", re.DOTALL) for text in texts(data / WEB)]
    sentences, rng = [sentence for page in pages for sentence in page], random.Random(1)
    while size > 0:
        text = "".join(rng.choices(sentences, k=len(rng.choice(pages))))
        size -= len(text.encode())
        yield text


def run(out: Path, **settings: Any) -> dict[str, Any]:
    """Curate in this process, and return the report."""
    with redirect_stdout(io.StringIO()):
        curate(Config.model_validate({"out": str(out), **settings}), overwrite=True)
    return json.loads((out / "report.json").read_bytes())
