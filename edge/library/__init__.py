"""Titles, notes and transcripts of recordings: their encrypted storage, creation and search."""
