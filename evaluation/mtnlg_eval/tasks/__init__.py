"""The tasks: what each one is, where its data comes from, and how its items are scored."""
