"""The cuda backend: an ONNX graph as fused Triton kernels, without TensorRT or torch."""
