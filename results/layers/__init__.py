"""Where an engine's time goes: its layers, mapped to ONNX nodes, grouped and compared."""
