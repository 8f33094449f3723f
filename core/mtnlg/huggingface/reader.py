"""Reads a Hugging Face folder in place, accounting for every tensor in it."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import reduce
from pathlib import Path

import torch

from mtnlg import regions
from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.index import weight_files, weight_map
from mtnlg.huggingface.names import DECODER_BIAS, WORD_BIAS, Counterpart, counterparts, tied_head_key
from mtnlg.regions import Region
from mtnlg.scratch import Scratch
from mtnlg.sharding import TOKEN_EMBEDDING, Entry
from mtnlg.tensor_file import StoredTensor, read_header
from mtnlg.weights import Weights

# Masks, positions and rotary tables that older versions of transformers saved with the weights.
_BUFFER = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq|position_ids|token_type_ids)")
_PREFIX = re.compile(r"^(bert\.|distilbert\.)?(transformer\.)?(model\.)?")
_TILE_ELEMENTS = 1 << 18  # Small enough to be transposed within the cache.


def _bare(key: str) -> str:
    """A model saved without its head has no prefix on its keys, and the first BERTs named their norms otherwise."""
    return _PREFIX.sub("", key).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _read(stored: StoredTensor, region: Region, scratch: Scratch) -> torch.Tensor:
    values = scratch.tensor(regions.shape_of(region), stored.dtype)
    stored.read_into(region, values)
    return values


def _copy_in_tiles(stored: StoredTensor, region: Region, target: torch.Tensor) -> None:
    """For a `target` of another type or order, without a second copy of the whole region."""
    scratch = Scratch()
    for tile in regions.row_chunks(region, _TILE_ELEMENTS):
        place = target[regions.index(regions.relative(tile, region))]
        if place.dtype == stored.dtype:
            stored.read_into(tile, place)
        else:
            place.copy_(_read(stored, tile, scratch))


def _stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for file in weight_files(folder):
        if not (folder / file).is_file():
            lost = [key for key, place in weight_map(folder).items() if place == file]
            raise MtnlgError(
                f"{folder / file} is missing, and with it {lost[0] if lost else 'every tensor'}. "
                "Copy it again, or save the model as safetensors."
            )
        for key, tensor in read_header(folder / file).items():
            if (first := found.setdefault(_bare(key), tensor)) is not tensor:
                raise MtnlgError(f"{folder}: {key} is stored twice, in {first.path.name} and {file}. Copy it again.")
    return found


class HuggingFaceWeights(Weights):
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        super().__init__(config)
        left = _stored_tensors(folder)
        if biases := [left.pop(key) for key in (WORD_BIAS, DECODER_BIAS) if key in left]:
            left |= dict.fromkeys([WORD_BIAS] if config.tied_head else [WORD_BIAS, DECODER_BIAS], biases[-1])
        self._sources: dict[str, list[tuple[Counterpart, StoredTensor]]] = defaultdict(list)
        for part in counterparts(config):
            stored = left.pop(_bare(part.key), None)
            if stored is None or stored.shape != part.shape:
                found = "is missing" if stored is None else f"has shape {list(stored.shape)}"
                raise MtnlgError(
                    f"{folder}: {part.key} {found}, but config.json calls for {list(part.shape)}. "
                    "Check that the config and the weights belong together."
                )
            self._sources[part.name].append((part, stored))
        if (head := left.pop(tied_head_key(config), None)) and not self._equals_embedding(head):
            raise MtnlgError(
                f"{folder}: {head.key} differs from the embedding that it is tied to. "
                'Set "tie_word_embeddings": false in config.json.'
            )
        if extra := [tensor.key for key, tensor in left.items() if not _BUFFER.fullmatch(key)]:
            raise MtnlgError(
                f"{folder}: config.json has no place for {len(extra)} stored tensor(s), such as {extra[0]}. "
                "Check that the config and the weights belong together."
            )

    def _equals_embedding(self, head: StoredTensor) -> bool:
        theirs, ours = Scratch(), Scratch()
        return head.shape == self.table[TOKEN_EMBEDDING].shape and all(
            torch.equal(_read(head, chunk, theirs).float(), self.read(TOKEN_EMBEDDING, chunk, scratch=ours).float())
            for chunk in regions.row_chunks(regions.whole(head.shape), _TILE_ELEMENTS)
        )

    def is_transposed(self, name: str) -> bool:
        return any(part.transposed for part, _ in self._sources[self._stored(name).name])

    def _dtype(self, entry: Entry, state: str) -> torch.dtype:
        return reduce(torch.promote_types, (stored.dtype for _, stored in self._sources[entry.name]))

    def _fill(self, entry: Entry, state: str, region: Region, out: torch.Tensor) -> None:
        for part, stored in self._sources[entry.name]:
            if common := regions.intersect(part.region, region):
                inside = regions.relative(common, part.region)
                target = out[regions.index(regions.relative(common, region))]
                if part.transposed:
                    _copy_in_tiles(stored, inside[::-1], target.T)
                elif stored.dtype == out.dtype:
                    stored.read_into(inside, target)
                else:
                    _copy_in_tiles(stored, inside, target)
