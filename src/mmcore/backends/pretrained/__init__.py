"""Pretrained networks on ONNX Runtime, and users' own encoders."""
