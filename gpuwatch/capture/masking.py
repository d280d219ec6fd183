"""Keeps secrets out of the recording, since reports get shared."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gpuwatch.recording.format import MASK

# A whole word of a name, so that `tokenizer`, `max_tokens` and `monkey` are no secrets.
_SECRET_WORD = re.compile(
    r"(?:^|_)(?:token|secrets?|passw(?:or)?d|pass(?:phrase)?|pwd|credentials?|auth|authorization|apikey|key|sig|"
    r"signature|cookie|dsn|webhook|pat)(?:_|$)"
)
_HARMLESS = re.compile(
    r"(?:^|_)(?:(?:pad|eos|bos|unk|cls|sep|mask|start|end|image|special|per|next)_token|token_(?:ids?|type|dim|len)|"
    r"(?:label|text|image|input|target|metric|sort|data|cache|monitor)_key|key_(?:dim|size|padding)|"
    r"(?:forward|backward|first|second)_pass)(?:_|$)"
)
_ALWAYS = re.compile(
    r"(?<=://)[^/\s'\"]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|sk-[\w-]{20,}|xox[a-z]-[\w-]{10,}|"
    r"A[KS]IA[A-Z0-9]{16})"
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80})"
_IN_COMMAND = re.compile(_NAME + r"(?:=|(?P<space> +))(?P<value>[^\s'\"&-][^\s'\"&]*)")
_QUOTED = re.compile(
    _NAME
    + (
        r"['\"]?\]?(?:: ?\w+)?(?: *[=:] *|(?P<space> +)|"
        r"(?P<comma>, *)(?:default=)?)[rbf]?(?P<quote>['\"])(?P<value>[^'\"\n]+)(?P=quote)"
    )
)
_PLAIN_WORDS = re.compile(r"[A-Za-z_ .-]*")


def _is_secret(name: str) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_WORD.search(words)) and not _HARMLESS.search(words)


def _mask_values(pattern: re.Pattern[str], text: str, is_code: bool) -> str:
    position = 0
    while match := pattern.search(text, position):
        name, groups = match["name"], match.groupdict()
        # In code, `token=token` names a variable and ("key", "value") is a pair of words.
        literal = not is_code or name.startswith("-") or text[: match.start()].endswith(("?", "&")) or "comma" in groups
        assigned = name.startswith("-") if groups.get("space") else True
        wordy = groups.get("comma") and not name.startswith("-") and _PLAIN_WORDS.fullmatch(match["value"])
        if literal and assigned and not wordy and _is_secret(name):
            text = text[: match.start("value")] + MASK + text[match.end("value") :]
        position = match.end("name")
    return text


def mask_text(text: str, is_code: bool = False) -> str:
    """Also makes the text valid Unicode: a path or an argument may hold any bytes."""
    text = _ALWAYS.sub(MASK, text.encode(errors="replace").decode())
    return _mask_values(_IN_COMMAND, _mask_values(_QUOTED, text, is_code), is_code)


def mask_command(command: Iterable[str]) -> list[str]:
    masked: list[str] = []
    secret_follows = False
    for word in command:
        name, equals, _ = word.partition("=")
        named_secret = bool(re.fullmatch(r"[\w.+-]+", name)) and _is_secret(name)
        if secret_follows and not word.startswith("--"):
            masked.append(MASK)
        else:
            is_shell_command = " " in word and not word.startswith("-") and masked[-1:] == ["-c"]
            masked.append(f"{name}={MASK}" if equals and named_secret and not is_shell_command else mask_text(word))
        secret_follows = word.startswith("-") and named_secret and not equals
    return masked
