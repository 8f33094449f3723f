"""The engine for encoders, which need no KV cache."""
