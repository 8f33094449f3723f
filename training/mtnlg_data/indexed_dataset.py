"""Megatron's .bin/.idx token datasets, with a sidecar that records the tokenizer."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import atomic_write, read_json_object
from mtnlg.utils.locks import locked
from mtnlg.utils.mapped_file import MappedFile
from mtnlg.utils.os_errors import naming

TEXT_VERSION, EXAMPLES_VERSION = 1, 2  # Of the sidecar.

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, id type, sequences, documents + 1.
_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SMALLEST_WIDE_VOCABULARY = 65500  # Where Megatron goes from 16 to 32 bits.
_LONGEST_SEQUENCE = 2**31 - 1
_LENGTHS_IN_IDENTITY = 1 << 20
_LARGEST_SIDECAR_BYTES = 1 << 16
_PROBES, _PROBE_LENGTH = 256, 4096


@dataclass(frozen=True)
class Sidecar:
    version: int
    tokenizer_fingerprint: str
    vocab_size: int
    eos_id: int
    documents: int
    tokens: int
    # For fine-tuning examples, whose sequences alternate between prompt and reply: a hash of their chat template.
    chat_format: str = ""


def dataset_prefix(path: str | Path) -> Path:
    """The prefix, given either it or the path of its .bin or .idx."""
    path = Path(path)
    return path.with_suffix("") if path.suffix in (".bin", ".idx") else path


def dataset_files(prefix: str | Path) -> tuple[Path, Path, Path]:
    """The tokens, the sidecar and the index."""
    return Path(f"{prefix}.bin"), Path(f"{prefix}.meta.json"), Path(f"{prefix}.idx")


def id_type_for(vocab_size: int) -> np.dtype:
    return np.dtype(_ID_TYPES[_type_code(vocab_size)])


class IndexedDataset:
    """A memory-mapped dataset. `tokens` is the whole stream; indexing gives one document."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = dataset_prefix(prefix)
        bin_path, sidecar_path, idx_path = dataset_files(self.prefix)
        for path in (idx_path, bin_path):
            if not path.is_file():
                raise MtnlgError(f"{path} is missing. A dataset needs both its .bin and its .idx.")
        id_type = self._map_index(idx_path)
        size = self._checked_size(id_type.itemsize)
        if size != bin_path.stat().st_size:
            raise self._damaged(f"the index describes {size:,} bytes, but the .bin has {bin_path.stat().st_size:,}")
        if size == 0:
            raise self._damaged("it holds no tokens")
        self._bin = MappedFile(bin_path)
        self._tokens = np.asarray(self._bin).view(id_type)
        self.sidecar = self._read_sidecar(sidecar_path) if sidecar_path.exists() else None
        if self.holds_examples:  # Packing reads the whole index.
            self._check_sequences(slice(None), id_type.itemsize)
            self._check_documents(slice(None))

    def __len__(self) -> int:
        return len(self._document_starts) - 1

    def __getitem__(self, document: int) -> np.ndarray:
        document = range(len(self))[document]
        self._idx.require_whole()
        self._check_documents(slice(document, document + 1))
        first, last = self._document_starts[document : document + 2].tolist()
        self._check_sequences(slice(max(0, first - 1), last + 1), self._tokens.itemsize)
        start, end = (
            int(self._offsets[sequence]) // self._tokens.itemsize
            if sequence < len(self._offsets)
            else len(self._tokens)
            for sequence in (first, last)
        )
        return self.tokens[start:end]

    @property
    def tokens(self) -> np.ndarray:
        self._bin.require_whole()
        return self._tokens

    @property
    def holds_examples(self) -> bool:
        return self.sidecar is not None and self.sidecar.version == EXAMPLES_VERSION

    def document_lengths(self) -> np.ndarray:
        self._idx.require_whole()
        return np.diff(np.append(self._offsets // self._tokens.itemsize, len(self._tokens))[self._document_starts])

    def replies(self, document: int) -> np.ndarray:
        """For each token of an example, whether it belongs to a reply."""
        self._idx.require_whole()
        lengths = self._lengths[self._document_starts[document] : self._document_starts[document + 1]]
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)

    def boundaries(self, start: int, stop: int) -> np.ndarray:
        """The token positions after `start` and before `stop` at which a document begins."""
        self._idx.require_whole()
        # Not np.searchsorted, which would copy the whole index because the format leaves it unaligned.
        width, starts = self._tokens.itemsize, self._document_starts
        first, last = bisect_right(self._offsets, start * width), bisect_left(self._offsets, stop * width)
        documents = slice(bisect_left(starts, first), bisect_left(starts, last))
        self._check_sequences(slice(max(0, first - 1), last + 1), width)
        self._check_documents(documents)
        return self._offsets[starts[documents]] // width

    def probe(self) -> np.ndarray:
        """About a million tokens from evenly spaced positions: all of them, in a smaller dataset."""
        tokens = self.tokens
        return np.concatenate([tokens[part] for part in _spread(len(tokens))])

    @cached_property
    def identity(self) -> str:
        """A hash of sampled tokens: independent of the path, and cheap even for terabytes."""
        digest = hashlib.sha256(struct.pack("<Q", len(self._tokens)))
        digest.update(self.probe().astype("<i8").tobytes())
        if self.holds_examples:
            digest.update(self._lengths[:_LENGTHS_IN_IDENTITY].tobytes())
        return digest.hexdigest()[:32]

    def require_in_vocabulary(self, ids: np.ndarray, vocab_size: int) -> None:
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        if outside.size:
            raise MtnlgError(
                f"{self.prefix} holds token id {outside[0]}, outside the vocabulary of {vocab_size}. "
                "Use the tokenizer that made the dataset, or tokenize its text again."
            )

    def _map_index(self, path: Path) -> np.dtype:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise MtnlgError(
                f"{path} is not a Megatron memory-mapped index. "
                "Make it with `mtnlg-data tokenize`, or with Megatron's `--dataset-impl mmap`."
            )
        _, version, type_code, sequences, starts = _HEADER.unpack(header)
        if version != 1:
            raise self._damaged(f"its index has version {version}, and only 1 is known")
        if type_code not in _ID_TYPES:
            raise self._damaged(f"its id type, code {type_code}, is not an integer type")
        expected = _HEADER.size + 12 * sequences + 8 * starts
        if expected != path.stat().st_size:
            raise self._damaged(f"the .idx should have {expected:,} bytes, but has {path.stat().st_size:,}")
        self._idx = MappedFile(path)
        index = np.asarray(self._idx)
        self._lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
        self._offsets = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._document_starts = np.frombuffer(index, "<i8", starts, _HEADER.size + 12 * sequences)
        return np.dtype(_ID_TYPES[type_code])

    def _checked_size(self, id_bytes: int) -> int:
        """The size of the .bin. Every rank opens the index, so most of a large one is checked only as it is used."""
        starts, count = self._document_starts, len(self._lengths)
        if not len(starts) or starts[0] != 0 or starts[-1] != count or self._offsets[:1].any():
            raise self._damaged("its documents do not cover its sequences")
        for part in _spread(count):
            self._check_sequences(part, id_bytes)
        for part in _spread(len(starts)):
            self._check_documents(part)
        return int(self._offsets[-1]) + int(self._lengths[-1]) * id_bytes if count else 0

    def _check_sequences(self, part: slice, id_bytes: int) -> None:
        sizes = self._lengths[part].astype(np.int64) * id_bytes
        if (sizes < 0).any() or not np.array_equal(np.diff(self._offsets[part]), sizes[:-1]):
            raise self._damaged("its offsets do not follow from its lengths")

    def _check_documents(self, part: slice) -> None:
        first, last, _ = part.indices(len(self._document_starts))
        starts = self._document_starts[max(0, first - 1) : last + 1]
        if (starts[1:] < starts[:-1]).any() or starts[0] < 0 or starts[-1] > len(self._lengths):
            raise self._damaged("its documents are out of order")

    def _read_sidecar(self, path: Path) -> Sidecar:
        if path.stat().st_size > _LARGEST_SIDECAR_BYTES:
            raise self._damaged(f"{path.name} is far too large")
        content = read_json_object(path)
        try:
            if content["version"] not in (TEXT_VERSION, EXAMPLES_VERSION):
                raise MtnlgError(
                    f"{path} has format version {content['version']}, but this release reads "
                    f"{TEXT_VERSION} and {EXAMPLES_VERSION}. Upgrade mtnlg, or tokenize the text again."
                )
            sidecar = Sidecar(**content)
        except (KeyError, TypeError) as error:
            raise self._damaged(f"{path.name} cannot be read ({error})") from error
        for field in fields(sidecar):
            if type(getattr(sidecar, field.name)).__name__ != field.type:
                raise self._damaged(f"'{field.name}' in {path.name} should be of type {field.type}")
        if (sidecar.documents, sidecar.tokens) != (len(self), len(self._tokens)):
            raise self._damaged(f"the counts in {path.name} are those of another dataset")
        if sidecar.version == EXAMPLES_VERSION and (self._document_starts % 2).any():
            raise self._damaged("its examples are not made of prompts and replies")
        return sidecar

    def _damaged(self, cause: str) -> MtnlgError:
        return MtnlgError(f"Dataset {self.prefix} is unusable: {cause}. Copy it again, or tokenize its text again.")


class DatasetWriter:
    """A context manager that streams documents to disk. The dataset appears only on a clean exit."""

    def __init__(
        self, prefix: str | Path, tokenizer_fingerprint: str, vocab_size: int, eos_id: int, chat_format: str = ""
    ) -> None:
        self._files, self._chat_format = dataset_files(prefix), chat_format
        self._partial = Path(f"{self._files[0]}.partial")
        self._fingerprint, self._vocab_size, self._eos_id = tokenizer_fingerprint, vocab_size, eos_id
        self._type_code, self._id_type = _type_code(vocab_size), id_type_for(vocab_size)
        self._lengths = array("i")
        self._document_starts = array("q", [0])
        self.tokens = 0

    @property
    def documents(self) -> int:
        return len(self._document_starts) - 1

    def __enter__(self) -> Self:
        busy = f"Another process is writing {self._files[0]}. Wait for it, or choose another prefix."
        with ExitStack() as stack:
            self._lock = stack.enter_context(locked(self._files[0], busy))
            self._partial.unlink(missing_ok=True)  # A fixed name, so that what a killed writer left is removed.
            self._bin = stack.enter_context(self._partial.open("ab"))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if self._lock.is_lost() or not self._partial.exists():
                raise MtnlgError(f"Another process has written or removed {self._partial}. Run this command again.")
            self._stack.callback(self._partial.unlink, missing_ok=True)
            if error_type is None:
                self._publish()

    def extend(self, ids: Sequence[int] | np.ndarray) -> None:
        """Append ids to the stream. `index_documents` then divides them into documents."""
        wide = np.asarray(ids, np.int64)
        if wide.size and not (wide.min() >= 0 and wide.max() < self._vocab_size):
            raise MtnlgError(f"Cannot store ids {wide.min()} to {wide.max()} with a vocabulary of {self._vocab_size}.")
        with naming(self._files[0]):
            self._bin.write(wide.astype(self._id_type).tobytes())
        self.tokens += wide.size

    def index_documents(self, lengths: Iterable[int]) -> None:
        """Index ids already added, end tokens included. A document too long for int32 takes several sequences."""
        for length in lengths:
            while length:
                self._lengths.append(min(length, _LONGEST_SEQUENCE))
                length -= self._lengths[-1]
            self._document_starts.append(len(self._lengths))

    def add_example(self, runs: Sequence[Sequence[int]]) -> None:
        """A whole document, as alternating prompts and replies. The last reply already has its end token."""
        self.extend([token for run in runs for token in run])
        self._lengths.extend(map(len, runs))
        self._document_starts.append(len(self._lengths))

    def _publish(self) -> None:
        lengths = np.asarray(self._lengths, "<i4")
        offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * self._id_type.itemsize
        header = _HEADER.pack(_MAGIC, 1, self._type_code, len(lengths), len(self._document_starts))
        index = [lengths, offsets.astype("<i8", copy=False), np.asarray(self._document_starts, "<i8")]
        version, counts = EXAMPLES_VERSION if self._chat_format else TEXT_VERSION, (self.documents, self.tokens)
        sidecar = Sidecar(version, self._fingerprint, self._vocab_size, self._eos_id, *counts, self._chat_format)
        content = {key: value for key, value in asdict(sidecar).items() if key != "chat_format" or value}
        bin_path, sidecar_path, idx_path = self._files
        # Nothing opens without its index, so the old one is deleted first and the new one is renamed last.
        with atomic_write(idx_path, locked=True) as idx, atomic_write(sidecar_path, locked=True) as meta:
            meta.write(json.dumps(content, indent=2).encode() + b"\n")
            idx.writelines([header, *(part.data for part in index)])
            for file in (meta, idx, self._bin):  # A full disk must show while the old dataset is still whole.
                file.flush()
                os.fsync(file.fileno())
            idx_path.unlink(missing_ok=True)
            self._partial.replace(bin_path)


def _type_code(vocab_size: int) -> int:
    return 8 if vocab_size < _SMALLEST_WIDE_VOCABULARY else 4


def _spread(count: int) -> list[slice]:
    """Evenly spaced slices that cover about a million of `count` items. Saved runs rely on this never changing."""
    if count <= _PROBES * _PROBE_LENGTH:
        return [slice(0, count)]
    starts = (probe * (count - _PROBE_LENGTH) // (_PROBES - 1) for probe in range(_PROBES))
    return [slice(start, start + _PROBE_LENGTH) for start in starts]
