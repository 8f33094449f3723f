"""Resharding, and conversion to and from other formats."""
