"""The files of `torch.save`, read and written a part at a time, with no code run from them."""
