"""Says whether a name or a text mentions a secret."""

import functools
import re

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_WORD_BREAK = re.compile(r"[_-]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)")
_SERVICES = "api|access|secret|private|auth|app|client|session|license|hf|hub|wandb|openai|aws|github|slack|ssh"
_PLAINLY_SECRET = re.compile(
    r"passw(or)?d|passphrase|secret|credential"
    rf"|(^|_)(pwd|pw|creds?|auth|oauth|authorization|bearer|cookies?|dsn|webhooks?|login|({_SERVICES})_?(key|token)s?)(_|$)"
    r"|(^|_)(?!(forward|backward|first|second|single|one|last|next|per|low|high|band)_)[a-z]+_(pass|pat)$"
)
# Models are full of tokens and keys, so these count only at the end of a name: `token_ids` is no secret.
_MAYBE_SECRET = re.compile(r"(^|_)(token|key|sig)(_(str|string|value|\d+))?$")
_PART_OF_A_MODEL = re.compile(
    r"(^|_)((pad|eos|bos|unk|cls|sep|mask|start|end|image|special|per|next|new|last|first)_token|"
    r"(label|text|image|input|target|metric|sort|data|cache|monitor)_key)$"
)
# What is a secret under any name: a URL's user and password or its signed query, and the well-known formats of keys.
SECRET_BY_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)"
    r"|(?<=hooks\.slack\.com/)[\w/]+"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|sk-[\w-]{20,}|xox[a-z]-[\w-]{10,}|eyJ[\w.-]{20,})"
    r"|\bA[KS]IA[A-Z0-9]{16}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
    r"|(?<![\w/.])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{32,}(?![\w/.])"
    r"|(?<=[?&][Ss]ignature=)[^&\s]+|(?<=-Signature=)[^&\s]+"
)


def first_mention(text: str, plainly: bool = False) -> re.Match[str] | None:
    """The first name in the text that suggests a secret. `plainly` leaves out those that a model may have too."""
    return next((match for match in _NAME.finditer(text) if _is_secret(match[0], plainly)), None)


@functools.lru_cache(maxsize=4096)
def _is_secret(name: str, plainly: bool) -> bool:
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    if _PLAINLY_SECRET.search(words) or name == "PASS":
        return True
    if plainly or _PART_OF_A_MODEL.search(words):
        return False
    return bool(_MAYBE_SECRET.search(words) or (name.isupper() and re.search(r"(^|_)(tokens?|keys?)(_|$)", words)))
