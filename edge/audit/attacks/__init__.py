"""Attacks that reconstruct audio from measurements or from the screen, without the key."""
