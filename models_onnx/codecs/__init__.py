"""Audio codecs, stored as directories of ONNX graphs, and the runtime that streams them."""
