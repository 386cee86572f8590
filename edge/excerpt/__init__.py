"""Verifiable excerpts: WAV files with a proof that a device signed their audio."""
