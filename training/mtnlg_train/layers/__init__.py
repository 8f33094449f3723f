"""How the trainer computes the model's layers: fused kernels, sequence parallelism and dropout."""
