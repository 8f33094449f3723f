"""Reads the files of `torch.save` a part at a time, and runs no code from them."""
