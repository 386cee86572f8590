"""Trains and exports the anonymizer. It needs PyTorch."""
