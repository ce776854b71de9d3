"""Serving formats: ONNX and StableHLO."""
