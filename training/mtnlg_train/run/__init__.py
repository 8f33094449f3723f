"""The run folder, its lock, and the training state that is stored besides tensors."""
