"""Masks a command line. Only what cannot be a secret stays: programs, scripts, the names of options, and numbers."""

import os
import re
from collections.abc import Iterator, Sequence

from gpuwatch.masking import MASK, valid_unicode
from gpuwatch.masking.names import SECRET_BY_SHAPE, first_mention

_NUMBER = r"[+-]?(\d{1,12}(\.\d*)?|\.\d+)([eE][+-]?\d+)?"
_PLAIN_VALUE = re.compile(rf"{_NUMBER}(,{_NUMBER})*|(?i:true|false|none|null|auto|cpu|cuda(:\d+)?|fp\d\d|bf16)")
_OPTION = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]{1,3}|--")
_SETTING = re.compile(r"(?P<name>[-+~]{0,2}[A-Za-z_][\w./-]*)=(?P<value>[^=].*)", re.DOTALL)
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate", "launch", "deepspeed", "srun", "run", "bash", "sh")


def mask_command(command: Sequence[str]) -> list[str]:
    return [valid_unicode(word) for word in _masked_words(command)]


def secrets_in(command: Sequence[str]) -> Iterator[str]:
    """Yields the values of the options whose names suggest a secret."""
    for before, word in zip(["", *command], command, strict=False):
        if (setting := _SETTING.fullmatch(word)) and first_mention(setting["name"]):
            yield setting["value"]
        elif _names_a_secret(before) and not word.startswith("--"):
            yield word


def _masked_words(command: Sequence[str]) -> Iterator[str]:
    secrets, in_arguments = set(secrets_in(command)), False
    for number, word in enumerate(command):
        setting = _SETTING.fullmatch(word)
        is_module = not in_arguments and command[number - 1] == "-m" and re.fullmatch(r"[\w.]+", word)
        is_code = number == 0 or is_module or _is_script(word) or (not in_arguments and word in _LAUNCHERS)
        in_arguments = in_arguments or word.endswith(".py")
        if word in secrets:
            yield MASK
        elif setting:
            is_plain = _PLAIN_VALUE.fullmatch(setting["value"]) and setting["value"] not in secrets
            yield word if is_plain else f"{setting['name']}={MASK}"
        elif is_code or _OPTION.fullmatch(word) or _PLAIN_VALUE.fullmatch(word):
            yield SECRET_BY_SHAPE.sub(MASK, word)
        else:
            yield MASK


def _is_script(word: str) -> bool:
    """A word with spaces may also be a whole shell command that ends in a script."""
    return word.endswith((".py", ".sh")) and bool(re.fullmatch(r"[^=\s]+", word) or os.path.isfile(word))


def _names_a_secret(word: str) -> bool:
    return bool(re.fullmatch(r"[\w.+-]+", word) and not _is_script(word) and first_mention(word))
