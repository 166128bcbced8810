"""Inference in 8-bit integers on a CPU, through ONNX Runtime."""
