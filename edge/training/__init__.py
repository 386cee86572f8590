"""The training sets of the learned decoder. Importing them requires PyTorch."""
