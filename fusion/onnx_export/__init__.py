"""Converts a PyTorch module to ONNX that TensorRT parses. Nothing here depends on the fusion network."""
