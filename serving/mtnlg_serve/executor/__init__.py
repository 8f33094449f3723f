"""Builds the engine, and runs it in this process or in supervised workers."""
