"""The cuda back end: torch's dense layers and Triton kernels, in CUDA graphs."""
