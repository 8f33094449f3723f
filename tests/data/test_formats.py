"""Stored formats: against Megatron's own code, against fixtures, and against a fuzzer."""

import json
import random
import shutil
import struct
import tracemalloc
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

from curatebench import corpora
from mtnlg.errors import MtnlgError
from mtnlg_data.curation.filters.quality import Classifier
from mtnlg_data.curation.report_views import page
from mtnlg_data.curation.words import Words
from mtnlg_data.indexed_dataset import DatasetWriter, IndexedDataset
from mtnlg_data.manifest import blend_members

FIXTURES = Path(__file__).parents[1] / "fixtures"
NUMBERS = [0, 1, 2, 3, 255, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
VALUES = [*map(str, NUMBERS), "-1", "1e999", "NaN", "9" * 5000, "null", "true", '"../x"', "[]", "{}", "[" * 5000]


@pytest.fixture(scope="module")
def megatrons_reader():
    with warnings.catch_warnings(action="ignore"):  # Megatron warns about missing Apex and Transformer Engine.
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    def read(prefix: str) -> list[np.ndarray]:
        dataset = IndexedDataset(prefix)
        return [dataset[number].copy() for number in range(len(dataset))]  # Deleting `dataset` unmaps the file.

    return read


@pytest.mark.slow
def test_megatron_reads_a_curated_corpus_token_for_token(real_data: Path, tmp_path: Path, megatrons_reader) -> None:
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(real_data / f"megatron-indexed/gpt2-tiny-{name}", tmp_path / name)
    source = {"name": "web", "path": str(real_data / corpora.WEB)}
    corpora.run(tmp_path / "out", sources=source, tokenizer=str(tmp_path))
    published = str(real_data / "megatron-indexed/meg-gpt2-openwebtext_text_document")
    for theirs, ours in ((str(tmp_path / "out/web"), published), (published, tmp_path / "out/web")):
        pairs = list(zip(megatrons_reader(theirs), IndexedDataset(ours), strict=True))
        assert len(pairs) == 1000
        assert all(np.array_equal(*pair) for pair in pairs)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"out/web{suffix}").read_bytes() == Path(published + suffix).read_bytes()


def test_megatron_reads_wide_ids(tmp_path: Path, megatrons_reader) -> None:
    with DatasetWriter(tmp_path / "wide", "", 70_001, eos_id=9) as writer:
        writer.extend([70_000, 1, 9])
        writer.index_documents([3])
    assert megatrons_reader(str(tmp_path / "wide"))[0].tolist() == [70_000, 1, 9]


def test_a_corpus_of_version_1_opens() -> None:
    folder = FIXTURES / "corpus-v1"
    assert blend_members(str(folder), 1, alone=True) == [(str(folder / "good.jsonl"), 3)]
    assert "near_duplicates" in page(json.loads((folder / "report.json").read_bytes()))
    classifier = Classifier.load(folder / "classifier.safetensors")
    assert classifier.score(Words("A fine essay")) > 0.6 > 0.4 > classifier.score(Words("buy cheap pills"))


def mutants(whole: bytes, is_json: bool) -> Iterator[bytes]:
    rng = random.Random(1)
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(rng.choice([1, 1, 2, 4])):
            position = rng.randrange(len(data) + 1)
            if rng.random() < 0.4:
                data[position : position + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
            elif is_json and (start := data.find(b": ", position) + 2) > 1:
                end = data.find(b"\n", start)
                data[start : end - (data[end - 1] == ord(","))] = rng.choice(VALUES).encode()
            else:
                number = struct.pack("<Q", rng.choice(NUMBERS))[: rng.choice([1, 4, 8])]
                data[position : position + len(number)] = number
        yield bytes(data)


def use_dataset(folder: Path) -> None:
    dataset = IndexedDataset(folder / "tiny")
    assert sum(map(len, dataset)) == dataset.document_lengths().sum() == len(dataset.tokens)
    dataset.boundaries(0, len(dataset.tokens))


def use_blend(folder: Path) -> None:
    for path, weight in blend_members(str(folder), 1, alone=False):
        assert Path(path).parent == folder
        assert 0 <= weight <= 1


def use_classifier(folder: Path) -> None:
    assert 0 <= Classifier.load(folder / "classifier.safetensors").score(Words("a fine essay")) <= 1


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("dataset-v1/tiny.idx", use_dataset),
        ("dataset-v1/tiny.meta.json", use_dataset),
        ("corpus-v1/blend.json", use_blend),
        ("corpus-v1/classifier.safetensors", use_classifier),
    ],
)
def test_a_fuzzed_file_works_or_gets_a_clear_error(tmp_path: Path, file: str, use) -> None:
    original, refused = FIXTURES / file, 0
    shutil.copytree(original.parent, tmp_path, dirs_exist_ok=True)
    use(tmp_path)
    tracemalloc.start()
    try:
        for data in mutants(original.read_bytes(), file.endswith(".json")):
            (tmp_path / original.name).write_bytes(data)
            try:
                use(tmp_path)
            except MtnlgError as error:
                assert str(tmp_path) in str(error)
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()
    assert refused > 150
