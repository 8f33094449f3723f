"""Back ends: the ways to run one rank's shard of the model."""
