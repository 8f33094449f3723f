"""The cpu back end: the model's operations, recorded once and run by C kernels."""
