"""Predicts a step's time from the GPU's peak FLOP/s, its memory bandwidth and its interconnects."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from mtnlg.config import ModelConfig
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.planner.flops import predicted_fraction
from mtnlg_train.planner.hardware import Gpu
from mtnlg_train.planner.shapes import MicroBatchShape, RankLayers, layers_by_rank


@dataclass(frozen=True)
class Efficiency:
    """The fractions of the data sheet's rates that are achieved."""

    matmuls: float
    memory: float
    links: float


# The only fitted numbers. They make three published runs come out right: see docs/planning.md.
FITTED = Efficiency(matmuls=0.79, memory=0.701, links=0.672)

# Assumed, not fitted.
_KERNEL_SECONDS = 5e-6
_KERNELS_PER_LAYER = 12  # In the forward pass.
_HOP_SECONDS = {"link": 2e-6, "network": 1e-5}
_HOST_LINK = 12e9  # Bytes a second between a GPU and its host.
_HOST_UPDATES = 5e8  # Parameters a second, on a rank's part of the host's cores.
_UPDATE_BYTES = 40  # The norm, clipping and Adam, for each parameter.
_LAMB_BYTES = 76  # On top of those: the decay, two norms and a second pass.


@dataclass(frozen=True)
class Software:
    """Where trainers differ. The defaults describe this one."""

    flash_attention: bool = True
    overlapped_all_reduce: bool = True  # The backward pass's all-reduces overlap with the weight gradients' matmuls.
    scattered_messages: bool = False  # Megatron's scatter/gather: each tp rank sends only a slice to the next stage.


@dataclass(frozen=True)
class StepTime:
    """Seconds. The first three are those of the busiest pipeline rank."""

    compute: float
    tensor_messages: float
    pipeline_messages: float
    bubble: float
    data_messages: float
    update: float

    @property
    def busy(self) -> float:
        """The part that grows with the batch."""
        return self.compute + self.tensor_messages + self.pipeline_messages

    @property
    def total(self) -> float:
        return self.busy + self.bubble + self.data_messages + self.update


_OURS = Software()


def micro_batches(recipe: Recipe) -> int:
    return math.ceil(recipe.batch / (recipe.micro_batch * recipe.layout.dp))


def step_time(
    config: ModelConfig, recipe: Recipe, gpu: Gpu, software: Software = _OURS, efficiency: Efficiency = FITTED
) -> StepTime:
    costs, count = _Costs(config, recipe, gpu, software, efficiency), micro_batches(recipe)
    distinct = Counter(layers_by_rank(config, recipe.pp, recipe.interleave))
    passes = {held: costs.micro_batch(held) for held in distinct}
    busiest = max(passes.values(), key=sum)
    # While the pipeline fills and drains, the busiest rank waits for one chunk of each of the others.
    others = sum(sum(passes[held]) * ranks for held, ranks in distinct.items()) - sum(busiest)
    parameters = max(held.parameters(costs.widths) for held in distinct)
    compute, tensor, pipeline = (count * seconds for seconds in busiest)
    # A last round of fewer than `pp` micro-batches leaves gaps, each time that it goes round the ranks again.
    # The gaps in its forward passes, a third of them, are filled by an earlier round's backward passes.
    gaps = (recipe.interleave - 1) * (-count % recipe.pp) * sum(busiest) * (2 / 3 if count > recipe.pp else 1)
    bubble = (others + gaps) / recipe.interleave
    return StepTime(compute, tensor, pipeline, bubble, costs.data_messages(parameters), costs.update(parameters))


class _Costs(MicroBatchShape):
    def __init__(self, config: ModelConfig, recipe: Recipe, gpu: Gpu, software: Software, rates: Efficiency) -> None:
        super().__init__(config, recipe)
        self.gpu, self.software = gpu, software
        self.flops = gpu.peak(recipe.precision) * rates.matmuls
        self.bandwidth = gpu.bandwidth * 1e9 * rates.memory
        self.link = gpu.link * 1e9 * rates.links
        self.network = gpu.network * 1e9 / 8 * rates.links
        self.hidden_bytes = self.tokens * config.hidden * self.element
        self.layer = self._layer()

    def micro_batch(self, held: RankLayers) -> tuple[float, float, float]:
        """One rank's compute, tensor messages and pipeline messages, forward and backward."""
        recipe, vocab = self.recipe, self.widths.vocab
        # The loss reads and writes the logits about eight times, half of them in fp32.
        head = 3 * self._matmul(self.config.hidden, vocab) + self.tokens * vocab * 24 / self.bandwidth
        head *= predicted_fraction(self.config, recipe)
        all_reduce = 2 * self._ring(self.hidden_bytes, recipe.tp, 1)
        overlapping = (self.widths.query + 2 * self.widths.kv, self.widths.up)
        overlap = sum(min(all_reduce, self._matmul(self.config.hidden, outputs)) for outputs in overlapping)
        layer = (6 if recipe.recompute == "full" else 4) * all_reduce - self.software.overlapped_all_reduce * overlap
        tensor = held.layers * layer + (held.first + held.last) * all_reduce
        sends = 2 * len(held.chunks) - held.first - held.last
        return held.layers * self.layer + held.last * head, tensor, sends * self._send()

    def data_messages(self, parameters: int) -> float:
        recipe = self.recipe
        gradients, weights = (self._ring(parameters * size, recipe.layout.dp, recipe.tp) for size in (4, self.element))
        if recipe.zero == 1:
            return gradients + weights
        # Gradients are reduce-scattered after each micro-batch, and stage 3 all-gathers the weights in both passes.
        count = micro_batches(recipe)
        return count * gradients + weights * (1 if recipe.zero == 2 else 2 * count)

    def update(self, parameters: int) -> float:
        own = parameters / self.recipe.layout.dp
        if self.recipe.offload:
            return own * ((4 + self.element) / _HOST_LINK + 1 / _HOST_UPDATES)
        return own * (_UPDATE_BYTES + _LAMB_BYTES * (self.recipe.optimizer == "lamb")) / self.bandwidth

    def _layer(self) -> float:
        recipe, widths, hidden = self.recipe, self.widths, self.config.hidden
        qkv = widths.query + 2 * widths.kv
        matmuls = sum(self._matmul(*shape) for shape in widths.matmuls(hidden))
        # Elements read and written: two norms, two residual adds, the activation and the heads' transpose.
        residual = (10 + bool(recipe.dropout)) * hidden / self.sequence_shards
        moved = self.tokens * (residual + widths.up + widths.ffn + qkv + widths.query) * self.element
        pointwise = moved / self.bandwidth + _KERNELS_PER_LAYER * _KERNEL_SECONDS
        attention, attention_backward = self._attention()
        forward = matmuls + pointwise + attention
        selective = attention
        if self.software.flash_attention:  # We recompute norms, activations and any attention scores.
            selective = pointwise / 2 + attention * bool(recipe.attention_dropout)
        recompute = {"none": 0.0, "selective": selective, "full": forward}[recipe.recompute]
        accumulation = widths.layer * 8 / self.bandwidth  # Into fp32 gradients.
        return forward + recompute + 2 * (matmuls + pointwise) + attention_backward + accumulation

    def _attention(self) -> tuple[float, float]:
        """Forward and backward."""
        full = 4 * self.tokens * self.context * self.widths.query / self.flops
        scores = self.tokens * self.context * self.widths.heads / self.bandwidth
        if not self.software.flash_attention:  # Each matmul, the softmax and dropout reads or writes all the scores.
            return full + scores * (6 * self.element + 1), 2 * full + scores * (9 * self.element + 1)
        if self.recipe.attention_dropout:  # We then use plain torch, which moves them more often and mostly in fp32.
            return full + scores * (6 * self.element + 34), 2 * full + scores * (8 * self.element + 37)
        unmasked = full if self.config.is_encoder else full / 2  # It skips the masked half.
        return unmasked, unmasked * 2.5  # The backward pass recomputes the scores.

    def _matmul(self, inputs: int, outputs: int) -> float:
        moved = (inputs * outputs + self.tokens * (inputs + outputs)) * self.element
        return max(2 * self.tokens * inputs * outputs / self.flops, moved / self.bandwidth)

    def _ring(self, size: float, members: int, stride: int) -> float:
        """An all-gather or a reduce-scatter, which is half an all-reduce, among ranks that lie `stride` apart."""
        if members * stride <= self.gpu.per_host:
            rate, hop = self.link, _HOP_SECONDS["link"]
        else:  # The members on one host pool their network cards.
            rate, hop = min(self.link, self.network * max(1, self.gpu.per_host // stride)), _HOP_SECONDS["network"]
        return size * (members - 1) / members / rate + hop * math.log2(members)

    def _send(self) -> float:
        recipe = self.recipe
        scattered = self.software.scattered_messages and not recipe.sequence_parallel
        size = self.hidden_bytes / (recipe.tp if scattered or recipe.sequence_parallel else 1)
        gather = self._ring(self.hidden_bytes, recipe.tp, 1) if scattered else 0.0
        if recipe.layout.ranks <= self.gpu.per_host:
            return size / self.link + _HOP_SECONDS["link"] + gather
        return size / self.network + _HOP_SECONDS["network"] + gather
