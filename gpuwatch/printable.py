"""Makes the user's text fit to show, whatever it holds."""

import re


def printable(text: str) -> str:
    """Spells out control characters, which could drive a terminal or reorder a line. Keeps newlines and tabs."""
    if text.isprintable():
        return text
    return "".join(
        letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1]
        for letter in text.replace("\r\n", "\n")
    )


def one_line(text: str) -> str:
    return re.sub(r"[\n\t]", " ", printable(text))
