"""The trainer's layers on a GPU: Triton kernels, where torch has none as good."""
