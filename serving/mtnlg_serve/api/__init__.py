"""The front end: protocols, validation, tokenizing and stop strings. It does not import torch."""
