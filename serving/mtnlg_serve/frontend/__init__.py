"""Validation and tokenization of requests, and detokenization of the engine's outputs. It never imports torch."""
