"""Sizes that the trainer works with and the planner counts. The planner may not import torch."""

BUCKET_ELEMENTS = {"cpu": 5_000_000, "cuda": 200_000_000}  # Of ZeRO's messages.
UPDATE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}  # Updated at a time.
SENDS_IN_FLIGHT = 4  # Between pipeline stages.
