"""Buffer sizes shared by the trainer and the planner, which may not import torch."""

BUCKET_ELEMENTS = {"cpu": 5_000_000, "cuda": 200_000_000}  # ZeRO's reduce and all-gather buckets.
OVERLAP_ELEMENTS = 40_000_000  # ZeRO-1 reduces this many gradients at a time, beside the backward pass.
UPDATE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}  # The optimizer updates this many at a time.
SENDS_IN_FLIGHT = 4  # Between pipeline stages.
_MAX_CPU_LOGITS, _MAX_GPU_LOGITS = 1 << 25, 1 << 28
_MIN_HEAD_ROWS = 512  # With fewer, the matmul is bound by reading the weights.


def head_rows(vocab: int, device: str) -> int:
    """The tokens in one chunk of the fused cross-entropy, for a vocabulary shard of this size."""
    return max(_MIN_HEAD_ROWS, (_MAX_CPU_LOGITS if device == "cpu" else _MAX_GPU_LOGITS) // vocab)
