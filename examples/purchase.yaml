name: purchase
models:
  - {path: bert.onnx, dims: {sequence: 128}}
precisions: fp16
capacity: 10ms
