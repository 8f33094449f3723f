"""Predicts the memory and the time of a layout. Nothing here imports torch."""
