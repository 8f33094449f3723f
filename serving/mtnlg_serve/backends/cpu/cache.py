"""The paged KV cache. A block's layers are contiguous, so that only the blocks in use are resident."""

from __future__ import annotations

from mtnlg.model.attention import AttentionSpec
from mtnlg_serve.backends.base import KV_BLOCK_SIZE
from mtnlg_serve.backends.cpu.memory import Arena
from mtnlg_serve.backends.cpu.structs import Format, round_up


class Cache:
    def __init__(self, spec: AttentionSpec, layers: range, blocks: int, kind: Format) -> None:
        self.format, self._layers = kind, layers
        self._layer_bytes = 2 * spec.kv_heads * KV_BLOCK_SIZE * round_up(spec.head_size, KV_BLOCK_SIZE) * kind.bits // 8
        # Three extra cache lines, or the same head of every block would compete for the same cache sets.
        self.block_stride = len(layers) * self._layer_bytes + 192
        self._blocks = Arena().bytes(blocks * self.block_stride).view(blocks, -1)

    def layer_address(self, layer: int) -> int:
        return self._blocks.data_ptr() + self._layers.index(layer) * self._layer_bytes

    def copy_block(self, source: int, target: int) -> None:
        blocks = self._blocks.numpy()  # torch would wake its own threads for this.
        blocks[target] = blocks[source]
