"""Formats for other programs and for pasting."""
