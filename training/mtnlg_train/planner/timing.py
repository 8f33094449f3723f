"""Predicts a step's time from the GPU's peak FLOP/s, its memory bandwidth and its interconnects."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import attended_keys
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.planner.flops import predicted_fraction
from mtnlg_train.planner.hardware import Gpu
from mtnlg_train.planner.shapes import LayerKind, Matmul, MicroBatchShape, RankLayers, layers_by_rank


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
_ROUTING_KERNELS = 40  # On top of those, with the wait for the experts' counts.
_HOP_SECONDS = {"link": 2e-6, "network": 1e-5}
_HOST_LINK = 12e9  # Bytes a second between a GPU and its host.
_HOST_UPDATES = 5e8  # Parameters a second, on a rank's part of the host's cores.
_UPDATE_BYTES = 40  # The norm, clipping and Adam, for each parameter.
_LAMB_BYTES = 76  # On top of those: the decay, two norms and a second pass.


@dataclass(frozen=True)
class Software:
    """Where trainers differ. The defaults describe this one."""

    fused_kernels: bool = True  # Flash attention, and a loss that works in place.
    overlapped_all_reduce: bool = True  # The backward pass's all-reduces overlap with the weight gradients' matmuls.
    overlapped_reduction: bool = True  # ZeRO-1 reduces gradients during the last backward pass.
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
    data = costs.data_messages(parameters, last_backward=busiest[0] * 2 / 3)
    return StepTime(compute, tensor, pipeline, bubble, data, costs.update(parameters))


class _Costs(MicroBatchShape):
    def __init__(self, config: ModelConfig, recipe: Recipe, gpu: Gpu, software: Software, rates: Efficiency) -> None:
        super().__init__(config, recipe)
        self.gpu, self.software = gpu, software
        self.flops = gpu.peak(recipe.precision) * rates.matmuls
        self.bandwidth = gpu.bandwidth * 1e9 * rates.memory
        self.link = gpu.link * 1e9 * rates.links
        self.network = gpu.network * 1e9 / 8 * rates.links
        self.hidden_bytes = self.tokens * config.hidden * self.element
        self.all_reduce = 2 * self._ring(self.hidden_bytes, recipe.tp, 1)
        self.layer_compute = {kind: self._layer(kind) for kind in self.widths.layers}
        self.layer_messages = {kind: self._tensor_messages(kind) for kind in self.widths.layers}

    def micro_batch(self, held: RankLayers) -> tuple[float, float, float]:
        """One rank's compute, tensor messages and pipeline messages, forward and backward."""
        recipe, vocab = self.recipe, self.widths.vocab
        # Our loss reads the logits twice and writes them once. Megatron's takes about eight passes, half in fp32.
        logit_bytes = 3 * self.element if self.software.fused_kernels else 24
        head = 3 * self._matmul(Matmul(self.config.embedding_size or self.config.hidden, vocab))
        head = (head + self.tokens * vocab * logit_bytes / self.bandwidth) * predicted_fraction(self.config, recipe)
        tensor = sum(held.by_chunk(self.layer_messages)) + (held.first + held.last) * self.all_reduce
        sends = 2 * len(held.chunks) - held.first - held.last
        return sum(held.by_chunk(self.layer_compute)) + held.last * head, tensor, sends * self._send()

    def data_messages(self, parameters: int, last_backward: float) -> float:
        recipe = self.recipe
        gradients, weights = (self._ring(parameters * size, recipe.layout.dp, recipe.tp) for size in (4, self.element))
        if recipe.zero == 1:
            return max(0.0, gradients - self.software.overlapped_reduction * last_backward) + weights
        # Gradients are reduce-scattered after each micro-batch, and stage 3 all-gathers the weights in both passes.
        count = micro_batches(recipe)
        return count * gradients + weights * (1 if recipe.zero == 2 else 2 * count)

    def update(self, parameters: int) -> float:
        own = parameters / self.recipe.layout.dp
        if self.recipe.offload:
            return own * ((4 + self.element) / _HOST_LINK + 1 / _HOST_UPDATES)
        return own * (_UPDATE_BYTES + _LAMB_BYTES * (self.recipe.optimizer == "lamb")) / self.bandwidth

    def _tensor_messages(self, kind: LayerKind) -> float:
        qkv, *_, up, _ = self.widths.layers[kind].matmuls
        overlapping = [qkv] if kind.has_experts else [qkv, up]
        overlap = sum(min(self.all_reduce, self._matmul(matmul)) for matmul in overlapping)
        full = self.recipe.recompute == "full"
        total = (6 if full else 4) * self.all_reduce - self.software.overlapped_all_reduce * overlap
        if self.config.qk_norm == "all":  # One number a token, for the queries and for the keys, in each pass.
            total += (6 if full else 4) * 2 * self._ring(4 * self.tokens, self.recipe.tp, 1)
        return total

    def _layer(self, kind: LayerKind) -> float:
        recipe, widths, layer, hidden = self.recipe, self.widths, self.widths.layers[kind], self.config.hidden
        matmuls = sum(map(self._matmul, layer.matmuls))
        # Elements read and written: the norms, two residual adds, the activation and the heads' transpose.
        residual = (2 * self.norms + 6 + bool(recipe.dropout)) * hidden / self.sequence_shards
        heads = 2 * (widths.query + widths.kv) * (1 + bool(self.config.qk_norm))
        routed = layer.routes * (7 * hidden + 2 * layer.matmuls[-1].inputs)  # Gathered, weighed, and summed in fp32.
        moved = self.tokens * (residual + layer.up + layer.ffn + heads + routed) * self.element
        kernels = _KERNELS_PER_LAYER + _ROUTING_KERNELS * kind.has_experts
        pointwise = moved / self.bandwidth + kernels * _KERNEL_SECONDS
        attention, attention_backward = self._attention(kind.window)
        forward = matmuls + pointwise + attention
        selective = pointwise / 2 if self.software.fused_kernels else attention  # We recompute norms and activations.
        recompute = {"none": 0.0, "selective": selective, "full": forward}[recipe.recompute]
        accumulation = layer.parameters * 8 / self.bandwidth  # Into fp32 gradients.
        return forward + recompute + 2 * (matmuls + pointwise) + attention_backward + accumulation

    def _attention(self, window: int | None) -> tuple[float, float]:
        """Forward and backward."""
        full = 4 * self.tokens * attended_keys(self.context, window) * self.widths.query / self.flops
        scores = self.tokens * self.context * self.widths.heads / self.bandwidth
        if not self.software.fused_kernels:  # Each matmul, the softmax and dropout reads or writes all the scores.
            return full + scores * (6 * self.element + 1), 2 * full + scores * (9 * self.element + 1)
        unmasked = full if self.config.is_encoder else full / 2  # It skips the masked half.
        return unmasked, unmasked * 2.5  # The backward pass recomputes the scores.

    def _matmul(self, matmul: Matmul) -> float:
        inputs, outputs, copies, share = matmul
        rows = self.tokens * share
        moved = (inputs * outputs + rows * (inputs + outputs)) * self.element
        return copies * max(2 * rows * inputs * outputs / self.flops, moved / self.bandwidth)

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
