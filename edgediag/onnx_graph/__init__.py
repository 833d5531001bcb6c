"""Builds ONNX graphs without torch: the builder, the named operators, and the preprocessing renderer."""
