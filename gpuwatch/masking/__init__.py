"""Keeps secrets out of recordings, since reports get shared. When in doubt, it masks."""

MASK = "***"


def valid_unicode(text: str) -> str:
    """A path or an argument may hold any bytes."""
    return text.encode(errors="replace").decode()
