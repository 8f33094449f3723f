"""The parts of the generation benchmark."""
