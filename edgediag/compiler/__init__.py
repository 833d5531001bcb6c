"""Compiles an ONNX file to fused steps and a memory plan, with one renderer per target: C and Triton."""
