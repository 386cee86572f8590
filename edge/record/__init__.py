"""Recording: audio sources, the encoder thread, exposure validation and the bundle's blocks."""
