"""The peak memory of each pipeline rank, by kind. It follows the trainer's own buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mtnlg.config import ModelConfig
from mtnlg.parallel.sharding import parameter_count
from mtnlg_train.config.buffer_sizes import BUCKET_ELEMENTS, SENDS_IN_FLIGHT, UPDATE_ELEMENTS, head_rows
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.planner.flops import predicted_share
from mtnlg_train.planner.shapes import Holding, holdings, widths_of
from mtnlg_train.planner.timing import micro_batches

KINDS = ("weights", "gradients", "optimizer", "activations", "workspace", "runtime")
# A CPU rank's is Python with torch and DeepSpeed. A GPU's is an allowance for CUDA's context, cuBLAS and NCCL.
RUNTIME = {"cpu": 350 << 20, "cuda": 2 << 30}
# A CPU rank takes smaller tensors from a heap that keeps its gaps. The share is fitted: see docs/planning.md.
_HEAP_TENSOR_BYTES, _HEAP_GAPS = 32 << 20, 0.4


@dataclass(frozen=True)
class RankMemory:
    """Bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int
    runtime: int
    # In the host's memory, and not in the total.
    offloaded: int
    saving: int  # The copy that a background save writes from. Only the first data rank makes one.

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.workspace + self.runtime


def checkpoint_bytes(config: ModelConfig, recipe: Recipe) -> int:
    return parameter_count(config) * _state_bytes(recipe)


def rank_memories(config: ModelConfig, recipe: Recipe, device: str) -> Iterator[RankMemory]:
    """One for each pipeline rank. `device` is cpu or cuda."""
    sizes = _Sizes(config, recipe, device)
    return (sizes.rank(rank, holding) for rank, holding in enumerate(holdings(config, recipe.pp, recipe.interleave)))


def host_bytes_needed(memories: Sequence[RankMemory], recipe: Recipe, device: str, local_ranks: int) -> int:
    """On the fullest host, during a save. Most of a rank's runtime is libraries, which a host holds once."""
    ranks, others = [], recipe.layout.dp - 1
    others = min(others, local_ranks + others % local_ranks)  # More of them would only fill more hosts alike.
    for memory in memories:
        own = memory.offloaded if device == "cuda" else memory.total - memory.runtime
        ranks += [own + memory.saving] * recipe.tp + [own] * recipe.tp * others
    return RUNTIME["cpu"] + max(sum(ranks[first : first + local_ranks]) for first in range(0, len(ranks), local_ranks))


def _state_bytes(recipe: Recipe) -> int:
    """A parameter's fp32 value and moments."""
    return 4 if recipe.optimizer == "sgd" else 12


class _Sizes:
    def __init__(self, config: ModelConfig, recipe: Recipe, device: str) -> None:
        self.config, self.recipe, self.device = config, recipe, device
        self.widths, self.dp = widths_of(config, recipe.tp), recipe.layout.dp
        self.context = recipe.context or config.context
        self.tokens = recipe.micro_batch * self.context
        self.element = 4 if recipe.precision == "fp32" else 2
        self.residual = config.hidden / (recipe.tp if recipe.sequence_parallel else 1)

    def rank(self, rank: int, holding: Holding) -> RankMemory:
        recipe, on_gpu = self.recipe, self.device == "cuda"
        parameters = holding.parameters(self.widths)
        own = parameters / self.dp
        weights = self.element * (own if recipe.zero == 3 else parameters)
        gradients = 4 * (parameters if recipe.zero == 1 else own)
        weight_is_part_of_master = recipe.zero == 1 and recipe.precision != "fp16" and not recipe.offload
        optimizer = own * (_state_bytes(recipe) - self.element * weight_is_part_of_master)
        offloaded = 0.0
        if recipe.offload and on_gpu:
            offloaded, optimizer = optimizer, 0
        activations = self._activations(rank, holding)
        # The update runs after the activations are gone, so only its excess over them adds to the peak.
        workspace = max(self._pass_workspace(holding, parameters), self._update_workspace(own) - activations)
        if not on_gpu and recipe.zero < 3 and self.tokens * self.config.hidden * self.element < _HEAP_TENSOR_BYTES:
            workspace += _HEAP_GAPS * activations
        saved = parameters - (holding.last and not holding.first) * self.widths.tied
        kinds = (weights, gradients, optimizer, activations, workspace, RUNTIME[self.device])
        return RankMemory(*map(round, (*kinds, offloaded, saved * _state_bytes(recipe))))

    def _kept(self, recompute: str) -> float:
        """What one block keeps of one micro-batch for the backward pass."""
        recipe, widths = self.recipe, self.widths
        if recompute == "full":
            return self.tokens * self.residual * self.element
        norm_inputs = 1 if self.config.parallel_residual else 2
        elements = norm_inputs * self.residual + 2 * widths.query + 2 * widths.kv + widths.up
        if self.config.is_encoder:  # Attention keeps its outputs, and the next product a copy that joins them.
            elements += widths.query
        masks = 2 * self.residual * bool(recipe.dropout)
        if recompute == "none":
            elements += 2 * self.residual + widths.ffn
            masks += 9 * widths.heads * self.context * bool(recipe.attention_dropout)
        return self.tokens * (elements * self.element + masks)

    def _activations(self, rank: int, holding: Holding) -> float:
        recipe, count = self.recipe, micro_batches(self.recipe)
        pp, chunks = recipe.pp, len(holding.chunks)
        if chunks == 1:
            passes = min(count, pp - rank)
            blocks = passes * holding.blocks
        else:  # Forward passes go round the chunks, `pp` micro-batches at a time.
            passes = min(count * chunks, (chunks - 1) * pp + 2 * (pp - 1 - rank) + 1)
            run = min(count, pp)
            rounds, rest = divmod(passes, run)
            blocks = run * sum(holding.chunks[turn % chunks] for turn in range(rounds))
            blocks += rest * holding.chunks[rounds % chunks]
        early = min(count, pp) * (chunks > 1 and rank in (0, pp - 1))  # Messages wait where the ring closes.
        outputs = passes + early + SENDS_IN_FLIGHT * (pp > 1)
        return blocks * self._kept(recipe.recompute) + outputs * self.tokens * self.residual * self.element

    def _pass_workspace(self, holding: Holding, parameters: int) -> float:
        """The larger of one block's backward pass and the head's, and ZeRO's buffers."""
        recipe, widths, hidden = self.recipe, self.widths, self.config.hidden
        block = self._kept("none") - self._kept(recipe.recompute)
        block += self.tokens * (widths.up + widths.ffn + 2 * hidden) * self.element
        predicted = self.tokens * predicted_share(self.config, recipe)
        rows = min(predicted, head_rows(widths.vocab))
        head = (
            rows * widths.vocab * (self.element + 4 * (self.device == "cuda")) + 2 * self.tokens * hidden * self.element
        )
        total = max(block, head * holding.last)
        if self.device == "cpu" and self.element == 2:  # Most CPUs multiply fp32 copies.
            total += 4 * (widths.largest + max(self.tokens * widths.up, rows * widths.vocab * holding.last))
        if recipe.zero > 1:
            total += widths.largest * (self.element + 4) + 4 * min(parameters, BUCKET_ELEMENTS[self.device])
        if recipe.zero == 3:
            total += self.element * max(2 * widths.block, widths.embedding, widths.head)
        return total

    def _update_workspace(self, own: float) -> float:
        copy = 4 * own * (self.recipe.zero > 1 and not self.recipe.offload)
        if self.recipe.zero == 2 and self.device == "cpu" and self.dp > 1:  # gloo gathers the weights into a copy.
            copy = max(copy, self.element * own * self.dp)
        return copy + 8 * min(own, UPDATE_ELEMENTS[self.device])
