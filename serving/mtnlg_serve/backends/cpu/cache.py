"""The paged KV cache. A block's layers are contiguous, so that only the blocks in use are resident."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg.model.attention import AttentionSpec
from mtnlg_serve.backends.base import BackendOptions
from mtnlg_serve.backends.cpu.memory import Arena
from mtnlg_serve.backends.cpu.native import Kernels
from mtnlg_serve.backends.cpu.structs import Attention, Format


class Cache:
    def __init__(
        self, config: ModelConfig, spec: AttentionSpec, layers: range, options: BackendOptions, kernels: Kernels
    ) -> None:
        layout = options.cache_layout
        self._places, self._groups = layout.places(config, layers), layout.groups
        self.format = Format.KV_INT8 if options.cache_dtype == "int8" else Format[options.dtype.upper()]
        if self.format == Format.BF16 and options.quantize:
            self.format = Format(kernels.library.fastest_cache_format(spec.head_size))
        self._layer_bytes = spec.kv_heads * kernels.library.kv_head_bytes(self.format, spec.head_size)
        # Three spare cache lines, which a tile of values may read. They also keep the same head of every block from
        # competing for the same cache sets.
        self._block_stride = layout.depth(config, layers) * self._layer_bytes + 192
        self._blocks = Arena().bytes(options.num_blocks * self._block_stride).view(options.num_blocks, -1)

    def bind(self, attention: Attention, layer: int) -> None:
        """Point a layer's attention at its part of the cache."""
        group, depth = self._places[layer]
        attention.format, attention.block_stride = self.format, self._block_stride
        attention.cache = self._blocks.data_ptr() + depth * self._layer_bytes
        attention.cache_group, attention.cache_groups = group, self._groups

    def copy_block(self, source: int, target: int) -> None:
        blocks = self._blocks.numpy()  # torch would wake its own threads for this.
        blocks[target] = blocks[source]
