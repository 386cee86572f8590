"""Model training, which needs PyTorch. Recording and playback never import it."""
