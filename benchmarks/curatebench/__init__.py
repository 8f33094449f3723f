"""The parts of curate.py."""
