"""Training and export of the learned decoder."""
