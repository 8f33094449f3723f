"""Turns requests into tokens. Every tensor rank runs the same engine on the same commands, in lockstep."""
