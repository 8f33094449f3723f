"""Training with tensor, pipeline and data parallelism on DeepSpeed."""
