"""Exports a model as ONNX pieces, and checks them against it."""
