"""From a graph to ONNX files."""
