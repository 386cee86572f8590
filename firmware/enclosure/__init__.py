"""The printable enclosure of the compact build. Nobody has printed it."""
