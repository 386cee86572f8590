"""The unrolled ADMM solver: its packaged ONNX graphs and their runtime."""
