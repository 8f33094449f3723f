"""The reference model and the inputs with which conversions and back ends are checked."""
