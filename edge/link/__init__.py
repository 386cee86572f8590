"""The optical link: modulation of codec frames onto the screen, and their demodulation."""
