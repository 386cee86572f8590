"""The recorder, the player and their command line."""
