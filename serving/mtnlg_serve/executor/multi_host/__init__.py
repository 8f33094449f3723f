"""Workers on several hosts, under torchrun."""
