"""Process groups, pipelines, ZeRO and the optimizer."""
