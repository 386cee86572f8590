"""The push-button recording service."""
