"""The cross-entropy in two passes over the logits, the second of which overwrites them with their gradient."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from mtnlg_train.layers.fused_cross_entropy import FusedCrossEntropy

_COLUMNS = 4096


class CudaCrossEntropy(FusedCrossEntropy):
    pads_vocabulary = True

    def cross_entropy(
        self, logits: torch.Tensor, targets: torch.Tensor, scale: float, needs_grad: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        (rows, width), group = logits.shape, self.split.group
        log_mass, target_logits = found = logits.new_empty(2, rows, dtype=torch.float32)
        _log_mass[(rows,)](logits, targets, found, width, len(self.ids), _COLUMNS, num_warps=8)
        if group.size > 1:
            everyones = group.all_gather(found)
            log_mass, target_logits = everyones[:, 0].logsumexp(0), everyones[:, 1].sum(0)
        if needs_grad:
            _logit_grads[rows, triton.cdiv(width, _COLUMNS)](
                logits, targets, log_mass, width, len(self.ids), float(scale), _COLUMNS, num_warps=8
            )
        return log_mass - target_logits, logits if needs_grad else None


@triton.jit
def _load_logits(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, vocab: int) -> tl.tensor:
    """The load is masked by the padded width, which is aligned, so that it stays a vector's."""
    return tl.where(columns < vocab, tl.load(row + columns, columns < WIDTH).to(tl.float32), float("-inf"))


@triton.jit(do_not_specialize_on_alignment=["targets"])
def _log_mass(
    logits: tl.tensor, targets: tl.tensor, found: tl.tensor, WIDTH: tl.constexpr, vocab: int, COLUMNS: tl.constexpr
) -> None:
    """`found` is [2, rows]: this shard's logsumexp, and the target's logit, or 0 if another rank has it."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * WIDTH
    top, mass = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, vocab, COLUMNS):
        values = _load_logits(logits, start + tl.arange(0, COLUMNS), WIDTH, vocab)
        new_top = tl.maximum(top, tl.max(values))
        top, mass = new_top, mass * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
    target = tl.load(targets + row)
    tl.store(found + row, top + tl.log(mass))
    tl.store(found + tl.num_programs(0) + row, tl.load(logits + target, (target >= 0) & (target < vocab), other=0.0))


@triton.jit(do_not_specialize_on_alignment=["targets"])
def _logit_grads(
    logits: tl.tensor, targets: tl.tensor, log_mass: tl.tensor, WIDTH: tl.constexpr, vocab: int, scale: float,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    logits += row.to(tl.int64) * WIDTH
    probabilities = tl.exp(_load_logits(logits, columns, WIDTH, vocab) - tl.load(log_mass + row))
    is_target = (columns == tl.load(targets + row)) & (columns < vocab)
    tl.store(logits + columns, (probabilities - is_target.to(tl.float32)) * scale, columns < WIDTH)
