"""Sizes that the trainer works with and the planner counts. The planner may not import torch."""

BUCKET_ELEMENTS = {"cpu": 5_000_000, "cuda": 200_000_000}  # Of ZeRO's messages.
UPDATE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}  # Updated at a time.
SENDS_IN_FLIGHT = 4  # Between pipeline stages.
_LOGITS_AT_ONCE = 1 << 25
_FEWEST_HEAD_ROWS = 512  # With fewer, each pass over the weights does too little.


def head_rows(vocab: int) -> int:
    """How many tokens the head scores at a time, on a rank with this share of the vocabulary."""
    return max(_FEWEST_HEAD_ROWS, _LOGITS_AT_ONCE // vocab)
