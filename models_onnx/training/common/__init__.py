"""Network blocks, data loading, optimizers and command-line options that all training shares."""
