"""The onnxruntime and tensorrt back ends, which run a converted folder's ONNX pieces."""
