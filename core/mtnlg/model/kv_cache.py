"""The KV cache's size and layout, for the server and the planner. Importing it does not import torch."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import cycle, product
from typing import NamedTuple

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import heads_of, stage_of

KV_BLOCK_SIZE = 16  # Tokens in a block of the KV cache.
_ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1}
_SCALE_BYTES = 4  # An int8 key or value has an fp32 scale.
_MAX_GROUPS = 8  # Each costs the scheduler time.


def kv_token_bytes(config: ModelConfig, dtype: str, tp: int = 1) -> int:
    """One token's keys and values in one layer, on the first tensor rank, which has the most heads."""
    head_bytes = config.head_size * _ELEMENT_BYTES[dtype] + (_SCALE_BYTES if dtype == "int8" else 0)
    return 2 * len(heads_of(config, tp, 0).kv) * head_bytes


def blocks_for(tokens: int) -> int:
    return -(-tokens // KV_BLOCK_SIZE)


class LayerPlace(NamedTuple):
    group: int
    depth: int  # Among the layers that a block of the group holds.


@dataclass(frozen=True)
class CacheLayout:
    """Divides the layers into groups that share one pool of blocks, as in vLLM's hybrid KV cache manager.

    A block holds one group's layers. The groups of full attention come first. The others hold windowed layers, and give
    up a block once the window has passed it. In a block table, entry `index * groups + group` is that group's block
    for the positions from `index * KV_BLOCK_SIZE`.
    """

    full_groups: int = 1
    window_groups: int = 0
    window: int = 0  # If 0, every layer is in a full group.

    @property
    def groups(self) -> int:
        return self.full_groups + self.window_groups

    def for_draft(self) -> CacheLayout:
        """A draft model uses its target's block tables. It may start late, and so needs the blocks that are kept."""
        return replace(self, window=0)

    def places(self, config: ModelConfig, layers: range) -> dict[int, LayerPlace]:
        """Where each of a stage's layers is cached."""
        full, windowed = cycle(range(self.full_groups)), cycle(range(self.full_groups, self.groups))
        places, depths = {}, Counter[int]()
        for layer in layers:
            group = next(windowed if self.window and config.attention_window(layer) else full)
            places[layer] = LayerPlace(group, depths[group])
            depths[group] += 1
        return places

    def depth(self, config: ModelConfig, layers: range) -> int:
        """How many layers a block has room for, in the stage that has `layers`."""
        return 1 + max(place.depth for place in self.places(config, layers).values())

    def max_depth(self, config: ModelConfig, pp: int) -> int:
        return max(self.depth(config, stage_of(config, pp, index).layers) for index in range(pp))

    def first_kept(self, position: int) -> int:
        """The index of a window group's first block that the token at `position` reads."""
        return max(0, position - self.window + 1) // KV_BLOCK_SIZE

    def num_blocks(self, tokens: int, chunk: int = 1) -> int:
        """The most blocks that a sequence holds on its way to `tokens` tokens, in steps of `chunk`."""
        blocks = blocks_for(tokens)
        return self.full_groups * blocks + self.window_groups * min(blocks, blocks_for(self.window + chunk - 2) + 1)

    def context(self, config: ModelConfig, num_blocks: int) -> int:
        """The longest sequence that so many blocks can serve."""
        fitting = range(KV_BLOCK_SIZE, config.context + KV_BLOCK_SIZE, KV_BLOCK_SIZE)
        return min(config.context, KV_BLOCK_SIZE * bisect_right(fitting, num_blocks, key=self.num_blocks))


@lru_cache(maxsize=64)
def cache_layout(config: ModelConfig, pp: int = 1, has_draft: bool = False) -> CacheLayout:
    """The grouping that leaves the least of a block empty, among those that make a whole context smaller."""
    windowed = sum(config.attention_window(layer) is not None for layer in range(config.layers))
    if not (config.window and windowed and config.generates):
        return CacheLayout()
    if windowed == config.layers:
        return CacheLayout() if has_draft else CacheLayout(0, 1, config.window)

    def sizes(layout: CacheLayout) -> tuple[int, int]:
        depth = layout.max_depth(config, pp)
        return depth * layout.groups, depth * layout.num_blocks(config.context)

    _, ungrouped = sizes(CacheLayout())
    counts = (pair for pair in product(range(1, _MAX_GROUPS), repeat=2) if sum(pair) <= _MAX_GROUPS)
    layouts = (CacheLayout(full, windows, config.window) for full, windows in counts)
    return min((layout for layout in layouts if sizes(layout)[1] < ungrouped), key=sizes, default=CacheLayout())
