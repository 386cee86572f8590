"""Intelligibility and speaker-verification metrics."""
