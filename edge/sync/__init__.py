"""Copies bundles and keys from a recorder over SSH. See docs/sync.md."""
