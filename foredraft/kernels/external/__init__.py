"""Drives a model that was compiled for another runtime, such as ONNX Runtime or TensorRT."""
