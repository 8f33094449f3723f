"""Triton kernels, each beside the function that launches it. None waits for the device."""

import os

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if this is unset, and 3.10 turns it off.
