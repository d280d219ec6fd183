"""Masks free text, such as an exception's message."""

import os
import re
import sys

from gpuwatch.masking import MASK, valid_unicode
from gpuwatch.masking.command import secrets_in
from gpuwatch.masking.names import SECRET_BY_SHAPE, first_mention

_SHORTEST_SECRET = 6
_QUOTED_OR_WITH_DIGITS = re.compile(r"""(?<=')[^'\s]+(?=')|(?<=")[^"\s]+(?=")|\b(?=\w*\d)(?=\w*[A-Za-z])\w+""")
_SENTENCE_GOES_ON = re.compile(r",? and |\(s\) in | is on | must ")
# What a failed subprocess says holds its whole command line.
_COMMAND = re.compile(r"(?<=Command ').*(?=' (returned|died|timed out))")

#: Secrets found in the script's source. A message may hold one without its name.
known_secrets: set[str] = set()


def mask_text(text: str) -> str:
    """A line that mentions a secret loses all that follows the mention, and whatever before it may be a value."""
    text = _COMMAND.sub(MASK, valid_unicode(text))
    for secret in sorted(_secrets_of_this_process(), key=len, reverse=True):
        text = text.replace(secret, MASK)
    lines, value_follows = [], False
    for line in SECRET_BY_SHAPE.sub(MASK, text).split("\n"):
        lines.append(MASK if value_follows else _mask_line(line))
        value_follows = bool(first_mention(line, plainly=True)) and line.rstrip().endswith((":", "=", "(", "[", "|"))
    return "\n".join(lines)


def _mask_line(line: str) -> str:
    mention = first_mention(line)
    if mention is None:
        return line
    before, rest = _QUOTED_OR_WITH_DIGITS.sub(MASK, line[: mention.start()]), line[mention.end() :]
    # torch's own messages speak of "query, key, and value". There the sentence stays, without what may be a value.
    if mention[0] in ("key", "token") and not first_mention(rest) and _SENTENCE_GOES_ON.match(rest):
        return before + mention[0] + _QUOTED_OR_WITH_DIGITS.sub(MASK, rest)
    return before + mention[0] + (f" {MASK}" if re.search(r"\w", rest) else rest)


def _secrets_of_this_process() -> set[str]:
    environment = os.environ.copy().items()
    variables = (value for name, value in environment if name not in ("PWD", "OLDPWD") and first_mention(name))
    return {each for each in (*variables, *secrets_in(sys.orig_argv), *known_secrets) if len(each) >= _SHORTEST_SECRET}
