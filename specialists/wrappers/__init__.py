"""Specialists that wrap third-party models: transformers, timm and ONNX."""
