"""Decryption, verification, decoding, anonymization and export of bundles."""
