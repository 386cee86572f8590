"""Attribution of a speech recognizer's output to frequency bands."""
