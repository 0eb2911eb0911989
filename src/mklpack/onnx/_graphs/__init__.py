"""Reads an onnx-ir graph: its values, tensors, shapes and features, and where its nodes came from."""
