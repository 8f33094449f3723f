"""The model, its sharding table, checkpoints and tokenizer: what every mtnlg command shares."""
