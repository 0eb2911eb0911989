"""`accelerate` and `accelerating`, and all else that knows how ONNX Runtime makes a session."""
