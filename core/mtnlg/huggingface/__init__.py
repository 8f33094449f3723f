"""The Hugging Face format: its config fields and tensor names, in both directions."""
