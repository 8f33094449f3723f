"""Plumbing that the commands share."""
