"""How the trainer computes the model's layers: fused, split by sequence, and with dropout."""
