"""The checkpoints of Megatron-LM and Megatron-DeepSpeed."""
