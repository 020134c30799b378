"""From ONNX files to graph facts, inputs, and converted files named by hash."""
