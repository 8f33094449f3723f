"""Parity checks' inputs, tolerances and error measures, for comparing a back end or a conversion with the model."""

from __future__ import annotations

import math
import random

import torch

from mtnlg.config import ModelConfig
from mtnlg.model.attention import Batch, BidirectionalBatch, CausalBatch
from mtnlg.parallel.groups import TensorGroup
from mtnlg.text.tokenizer import Tokenizer

# int8 and int4 are for the cpu back end, which rounds in its own way and so is compared with the unrounded model.
TOLERANCES = {"fp32": 0.001, "fp16": 0.03, "bf16": 0.15, "int8": 0.1, "int4": 0.6}
CPU_LENGTH, GPU_LENGTH = 40, 160  # Of the longest text.
SCORED = 12  # The last tokens of each of a decoder's texts, whose logits are compared.
TEXTS = (
    "The river rises in the hills to the north, and runs for two hundred miles before it reaches the sea. In spring, "
    "when the snow melts, it often floods the fields on both banks, and farmers move their cattle to higher ground.",
    "To make bread, mix the flour with water, salt and yeast, and knead the dough for ten minutes. Leave it in a warm "
    "place until it has doubled in size. Then shape it, let it rise again, and bake it in a very hot oven.",
)


class ParityCase:
    """Concatenated texts, and the token indices whose outputs are compared. An encoder's texts differ in length."""

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer | None, length: int, count: int = len(TEXTS)) -> None:
        self._is_encoder, length = config.is_encoder, min(length, config.context)
        self.lengths = [length, length - length // 3, min(3, length)] if config.is_encoder else [length] * count
        generator, tokens = random.Random(0), []
        for index, size in enumerate(self.lengths):
            ids = tokenizer.encode(f"{TEXTS[index % len(TEXTS)]} " * 4, config.is_encoder) if tokenizer else []
            if config.is_encoder:
                del ids[size - 1 : -1]  # [SEP] stays: it is where BERT's activations are largest.
            ids += generator.choices(range(config.vocab), k=size)
            tokens += [token % config.vocab for token in ids[:size]]
        self.tokens = torch.tensor(tokens)
        halves = 2 if config.segments > 1 else 1
        self.segments = torch.cat([torch.arange(size) * halves // size for size in self.lengths])
        self.scored = [at for at in range(len(tokens)) if not config.generates or at % length >= length - SCORED]

    def batch(self, device: torch.device | str = "cpu") -> Batch:
        if self._is_encoder:
            return BidirectionalBatch(self.lengths, self.segments.to(device))
        return CausalBatch(len(self.lengths), self.lengths[0], device)


def describe_error(error: float, tolerance: float) -> str:
    return f"an error of {error:.2g}, where {tolerance:g} is allowed" if error < math.inf else "NaN or infinity"


def state_error(found: torch.Tensor, expected: torch.Tensor, group: TensorGroup) -> float:
    """The RMS over tokens of the relative L2 error, on the worst rank."""
    squares = (found.cpu().double() - expected).square().sum(1) / expected.double().square().sum(1).clamp(min=1e-30)
    return group.all_gather(torch.tensor([_root_mean(squares)])).max().item()


def logit_error(found: torch.Tensor, expected: torch.Tensor, group: TensorGroup) -> float:
    """The RMS over rows of std(error) / std(logits). Adding a constant to a row changes nothing."""
    return _root_mean(variances(found.cpu() - expected, group) / variances(expected, group).clamp(min=1e-30))


def variances(rows: torch.Tensor, group: TensorGroup) -> torch.Tensor:
    """The variance of each whole row, from each rank's shard of it."""
    rows = rows.double()
    sums = torch.stack([torch.ones_like(rows).sum(1), rows.sum(1), rows.square().sum(1)])
    count, total, squares = group.all_gather(sums).sum(0)
    return (squares / count - (total / count).square()).clamp(min=0)


def _root_mean(squares: torch.Tensor) -> float:
    return squares.mean().sqrt().nan_to_num(math.inf, math.inf).item()
