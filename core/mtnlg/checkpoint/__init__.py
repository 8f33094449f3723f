"""The checkpoint format: safetensors shards, a JSON manifest and the tokenizer, in one folder."""
