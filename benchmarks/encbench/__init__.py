"""The parts of encode.py."""
