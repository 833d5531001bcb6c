"""The engines that run a bundle's ONNX files."""
