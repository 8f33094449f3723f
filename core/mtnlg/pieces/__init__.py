"""A model as ONNX pieces, cut at attention and at each sum over ranks, and the TensorRT engines built from them."""
