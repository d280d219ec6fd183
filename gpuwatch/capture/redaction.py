"""Keeps secrets out of the recording, since reports get shared."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from gpuwatch.recording.format import REDACTED

# A whole word of a name, so that `tokenizer`, `max_tokens` and `monkey` are no secrets.
_SECRET_WORD = re.compile(
    r"(?:passw(?:or)?d|secrets?|token|apikey|(?:^|_)(?:pass(?:phrase)?|pwd|credentials?|auth|authorization|key|sig|"
    r"signature|cookie|dsn|webhook|pat|login))(?:_|$)"
)
_HARMLESS = re.compile(
    r"(?:^|_)(?:(?:pad|eos|bos|unk|cls|sep|mask|start|end|image|special|per|next)_token|token_(?:ids?|type|dim|len)|"
    r"(?:label|text|image|input|target|metric|sort|data|cache|monitor)_key|key_(?:dim|size|padding|error)|"
    r"(?:forward|backward|first|second)_pass)(?:_|$)"
)
_ALWAYS = re.compile(
    r"(?<=://)[^/\s'\"]+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|sk-[\w-]{20,}|xox[a-z]-[\w-]{10,})"
    r"|\bA[KS]IA[A-Z0-9]{16}"
    r"|(?<=['\"])(?=[A-Za-z]*\d)[A-Za-z0-9]{32,}(?=['\"])"
)
_NAMED_VALUE = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{1,80})['\"]?\]?(?P<link> *= *|: *| +)[rbf]?"
    r"(?:(?P<quote>['\"])(?P<quoted>[^'\"\n]+)(?P=quote)|(?P<bare>[^\s'\"&=-][^\s'\"&]*))"
)


def _is_secret(name: str) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return " " not in name and bool(_SECRET_WORD.search(words)) and not _HARMLESS.search(words)


def redact(text: str, is_code: bool = False) -> str:
    """Also makes the text valid Unicode: a path or an argument may hold any bytes."""
    text = text.encode(errors="replace").decode()
    text, position = _ALWAYS.sub(REDACTED, _redact_literals(text) if is_code else text), 0
    while match := _NAMED_VALUE.search(text, position):
        name, link, value = match["name"], match["link"], "quoted" if match["quote"] else "bare"
        # In code, `token=token` passes a variable on. Only an option, a URL or a shell's NAME=value holds the secret.
        in_shell = link == "=" and (name.isupper() or text[match.start() - 1 : match.start()] in ("?", "&"))
        is_literal = name.startswith("-") or (not link.isspace() and (value == "quoted" or not is_code or in_shell))
        if is_literal and _is_secret(name):
            text = text[: match.start(value)] + REDACTED + text[match.end(value) :]
        position = match.end("name")
    return text


def _redact_literals(code: str) -> str:
    """Hides every string that the code gives to a secret's name. Lines keep their numbers."""
    if not re.search(r"['\"]", code):
        return code
    try:
        # With no backslash there is no invalid escape to warn of, and every position stays as it is.
        tree = ast.parse(re.sub(r"\\[ -~]", "__", code))
    except (SyntaxError, ValueError, RecursionError):
        return code
    secrets = {node for name, value in _named_values(tree) if _is_secret(name) for node in _strings(value)}
    lines = code.encode().split(b"\n")
    for node in sorted(secrets, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        quote = '"""' if last > first else lines[first][: node.end_col_offset][-1:].decode()
        redacted = (quote + REDACTED + "\n" * (last - first) + quote).encode()
        joined = lines[first][: node.col_offset] + redacted + lines[last][node.end_col_offset :]
        lines[first : last + 1] = joined.split(b"\n")
    return b"\n".join(lines).decode()


def _named_values(tree: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    def name_of(node: ast.AST | None) -> str:
        node = node.slice if isinstance(node, ast.Subscript) else node
        name = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", None)
        return name if isinstance(name, str) else ""

    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield from ((name_of(target), node.value) for target in node.targets)
        elif isinstance(node, (ast.AnnAssign, ast.NamedExpr)) and node.value:
            yield name_of(node.target), node.value
        elif isinstance(node, ast.keyword):
            yield node.arg or "", node.value
        elif isinstance(node, ast.Dict):
            yield from zip(map(name_of, node.keys), node.values, strict=True)
        elif isinstance(node, ast.arguments):
            yield from zip((each.arg for each in node.args[::-1]), node.defaults[::-1], strict=False)
        elif isinstance(node, ast.Call) and node.args:
            # As in login("..."), setdefault("API_KEY", "...") and add_argument("--token", default="...").
            yield from ((name_of(node.func), argument) for argument in node.args)
            defaults = [keyword.value for keyword in node.keywords if keyword.arg == "default"]
            if isinstance(node.args[0], ast.Constant):
                yield from ((name_of(node.args[0]), value) for value in (*node.args[1:], *defaults))


def _strings(node: ast.AST) -> Iterator[ast.expr]:
    """But not those that only say where a secret is kept, as in os.environ["API_KEY"]."""
    if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes))):
        value = getattr(node, "value", None)
        only_names_it = isinstance(value, str) and re.fullmatch(r"[A-Z_]+|-[\w-]+", value) and _is_secret(value)
        if value != "" and not only_names_it:
            yield node
    elif not isinstance(node, (ast.Lambda, ast.Subscript)):
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)


def redact_command(command: Iterable[str]) -> list[str]:
    redacted: list[str] = []
    secret_follows = False
    for word in command:
        name, equals, _ = word.partition("=")
        named_secret = bool(re.fullmatch(r"[\w.+-]+", name)) and _is_secret(name)
        if secret_follows and not word.startswith("--"):
            redacted.append(REDACTED)
        elif equals and named_secret and redacted[-1:] != ["-c"]:
            redacted.append(f"{name}={REDACTED}")
        else:
            redacted.append(redact(word))
        secret_follows = word.startswith("-") and named_secret and not equals
    return redacted
