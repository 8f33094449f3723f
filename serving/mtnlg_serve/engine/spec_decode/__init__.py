"""Speculative decoding, from n-grams or a draft model."""
