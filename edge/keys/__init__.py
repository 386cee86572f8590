"""Key files: their encryption, their contents, and the keyring that opens them."""
