import os
import re
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import psutil
import pytest

from mtnlg.errors import MtnlgError
from mtnlg.utils.os_errors import explain
from mtnlg_data import indexed_dataset
from mtnlg_data.indexed_dataset import DatasetWriter, IndexedDataset, Sidecar

VERSION_1 = Path(__file__).parents[1] / "fixtures/dataset-v1"


def write(prefix: Path, documents: list[list[int]], vocab_size: int = 300) -> IndexedDataset:
    with DatasetWriter(prefix, "0" * 32, vocab_size, eos_id=0) as writer:
        for ids in documents:
            writer.extend([*ids, 0])
            writer.index_documents([len(ids) + 1])
    return IndexedDataset(prefix)


def test_format_version_1_opens() -> None:
    dataset = IndexedDataset(VERSION_1 / "tiny")
    assert [ids.tolist() for ids in dataset] == [[1, 0], [2, 299, 0], [4, 0]]
    assert dataset.sidecar == Sidecar(1, "0" * 32, vocab_size=300, eos_id=0, documents=3, tokens=7)


@pytest.mark.parametrize(("vocab_size", "width"), [(65_499, 2), (65_500, 4), (70_001, 4)])
def test_id_width_follows_the_vocabulary(tmp_path: Path, vocab_size: int, width: int) -> None:
    dataset = write(tmp_path / "v1.2", [[vocab_size - 1]], vocab_size)
    assert (dataset[0].tolist(), dataset.tokens.itemsize) == ([vocab_size - 1, 0], width)


def test_offsets_pass_32_bits(tmp_path: Path) -> None:
    long = 2**31 - 1
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, 2, 3)
    (tmp_path / "big.idx").write_bytes(header + struct.pack("<2i2q3q", long, 1, 0, 4 * long, 0, 1, 2))
    with (tmp_path / "big.bin").open("wb") as sparse:
        sparse.seek(4 * long)
        sparse.write(struct.pack("<i", 70_000))
    assert IndexedDataset(tmp_path / "big")[1].tolist() == [70_000]


def test_written_offsets_pass_32_bits(tmp_path: Path) -> None:
    with DatasetWriter(tmp_path / "big", "", 70_001, eos_id=0) as writer:
        writer._bin.truncate(4 * 2**30)  # A sparse stand-in for 2**30 ids.
        writer.tokens = 2**30
        writer.index_documents([2**29, 2**29])
        writer.extend([70_000, 0])
        writer.index_documents([2])
    assert IndexedDataset(tmp_path / "big")[2].tolist() == [70_000, 0]


def test_an_overlong_document_takes_several_sequences(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(indexed_dataset, "_LONGEST_SEQUENCE", 2)
    assert [ids.tolist() for ids in write(tmp_path / "a", [[1, 2, 3, 4], [5]])] == [[1, 2, 3, 4, 0], [5, 0]]


@pytest.mark.parametrize("file", ["tiny.bin", "tiny.idx", "tiny.meta.json"])
def test_every_truncation_is_refused(tmp_path: Path, file: str) -> None:
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    whole = (VERSION_1 / file).read_bytes().removesuffix(b"\n")
    for size in range(len(whole)):
        (tmp_path / file).write_bytes(whole[:size])
        with pytest.raises(MtnlgError, match="tiny"):
            IndexedDataset(tmp_path / "tiny")


def test_every_damaged_index_byte_is_refused(tmp_path: Path) -> None:
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    whole = (VERSION_1 / "tiny.idx").read_bytes()
    for position, byte in enumerate(whole):
        (tmp_path / "tiny.idx").write_bytes(whole[:position] + bytes([byte ^ 0xFF]) + whole[position + 1 :])
        with pytest.raises(MtnlgError, match="tiny"):
            IndexedDataset(tmp_path / "tiny")


@pytest.mark.parametrize("column", [34 + 4 * 50, 34 + 4 * 100 + 8 * 50, 34 + 12 * 100 + 8 * 50])
def test_a_large_index_is_checked_as_it_is_used(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, column: int) -> None:
    monkeypatch.setattr(indexed_dataset, "_PROBES", 2)
    monkeypatch.setattr(indexed_dataset, "_PROBE_LENGTH", 4)
    write(tmp_path / "a", [[1, 2]] * 100)
    with (tmp_path / "a.idx").open("r+b") as index:
        index.seek(column + 1)  # Document 50's length, offset or first sequence.
        index.write(b"\x7f")
    dataset = IndexedDataset(tmp_path / "a")
    assert dataset.boundaries(0, 10).tolist() == [3, 6, 9]
    with pytest.raises(MtnlgError, match="unusable"):
        for start in range(0, 300, 10):
            dataset.boundaries(start, start + 11)


def test_a_newer_format_is_refused(tmp_path: Path) -> None:
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tiny.meta.json").write_text('{"version": 3}')
    with pytest.raises(MtnlgError, match="format version 3"):
        IndexedDataset(tmp_path / "tiny")


def test_a_failed_write_keeps_the_old_dataset(tmp_path: Path) -> None:
    write(tmp_path / "a", [[7]])
    with pytest.raises(MtnlgError, match="vocabulary of 300"):
        write(tmp_path / "a", [[1], [300]])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.bin", "a.idx", "a.meta.json"]
    assert IndexedDataset(tmp_path / "a").tokens.tolist() == [7, 0]


def test_a_killed_writer_does_not_block_but_a_live_one_does(tmp_path: Path) -> None:
    (tmp_path / "a.bin.partial").write_bytes(b"left over")
    with DatasetWriter(tmp_path / "a", "", 300, 0) as first:
        first.extend([0])
        first.index_documents([1])
        with pytest.raises(MtnlgError, match="Another process"):
            write(tmp_path / "a", [[1]])
    assert IndexedDataset(tmp_path / "a").tokens.tolist() == [0]


def test_reads_and_reproduces_megatrons_own_files(real_data: Path, tmp_path: Path) -> None:
    theirs = IndexedDataset(real_data / "megatron-indexed/meg-gpt2-openwebtext_text_document.idx")
    assert (len(theirs), len(theirs.tokens), theirs.sidecar) == (1000, 1_361_845, None)
    with DatasetWriter(tmp_path / "ours", "", 5001, int(theirs[0][-1])) as writer:
        for ids in theirs:
            writer.extend(ids)
            writer.index_documents([len(ids)])
    assert (tmp_path / "ours.idx").read_bytes() == Path(f"{theirs.prefix}.idx").read_bytes()
    assert np.array_equal(IndexedDataset(tmp_path / "ours").tokens, theirs.tokens)


def test_open_datasets_hold_no_descriptors_and_are_unmapped_when_freed(tmp_path: Path) -> None:
    write(tmp_path / "a", [[7]])
    before = psutil.Process().num_fds()
    views = [IndexedDataset(tmp_path / "a")[0] for _ in range(600)]
    assert psutil.Process().num_fds() <= before
    assert views.pop().tolist() == [7, 0]
    views.clear()
    assert str(tmp_path / "a.bin") not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
@pytest.mark.parametrize("size", [0, 50])
def test_a_file_cut_while_open_is_an_error_not_a_bus_error(tmp_path: Path, name: str, size: int) -> None:
    dataset = write(tmp_path / "a", [[7]] * 5000)
    os.truncate(tmp_path / name, size)
    for read in (lambda: dataset[4999], lambda: (dataset.tokens[9000:], dataset.boundaries(9000, 9100))):
        with pytest.raises(MtnlgError, match=f"{name} was cut from .* to {size} bytes while it was in use. Restore"):
            read()


def test_a_dataset_replaced_while_open_is_read_as_it_was(tmp_path: Path) -> None:
    dataset = write(tmp_path / "a", [[7]] * 5000)
    write(tmp_path / "a", [[8]])
    assert dataset[4999].tolist() == [7, 0]


@pytest.mark.parametrize("documents", [100, 5000])
def test_a_failed_write_names_the_file_and_leaves_nothing(tmp_path: Path, documents: int) -> None:
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, before[1]))
    try:
        with pytest.raises(OSError) as caught:
            write(tmp_path / "a", [[7]] * documents)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert re.match(rf"{tmp_path}/a\.\S+: File too large\. Raise `ulimit -f`", explain(caught.value))
    assert not list(tmp_path.iterdir())
