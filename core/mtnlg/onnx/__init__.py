"""ONNX pieces at run time: their manifest, their driver, and TensorRT's engines."""
