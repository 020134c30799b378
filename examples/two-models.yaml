# ResNet-50 and BERT-base on both backends. benchmarks/export_models.py writes the two files.
name: two-models
models:
  - path: models/resnet50.onnx
    profiles:
      small:
        images: {min: 1x3x224x224, opt: 1x3x224x224, max: 8x3x224x224}
      large:
        images: {min: 16x3x224x224, opt: 64x3x224x224, max: 64x3x224x224}
    dims: {batch: [1, 8, 64]}
  - path: models/bert.onnx
    profiles:
      small:
        "*": {min: 1x128, opt: 1x128, max: 8x128}
      large:
        "*": {min: 16x128, opt: 64x128, max: 64x128}
    dims: {batch: [1, 8, 64]}
precisions: [fp32, fp16]
backends: [tensorrt, onnxruntime]
