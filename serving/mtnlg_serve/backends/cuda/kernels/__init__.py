"""Triton kernels, each beside the function that launches it. None synchronizes with the device."""
