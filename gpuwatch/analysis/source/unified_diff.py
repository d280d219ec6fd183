"""Writes a changed file as a diff that `git apply` and `patch -p1` accept."""

import difflib
import itertools
import os
from collections.abc import Iterator
from pathlib import PurePath

from gpuwatch.analysis.recorded.source_file import SourceFile

_CONTEXT = 2
_NO_CONTEXT_NOTE = "# The next line is masked, so apply this with `git apply --unidiff-zero`\n"
_NO_NEWLINE = "\n\\ No newline at end of file\n"


def unified_diff(changes: dict[SourceFile, str], directory: str) -> str | None:
    """`changes` has each file's new text. None if a line to be changed is not known exactly as the file has it."""
    # Through symbolic links, since neither tool follows one.
    paths = {file: file.source.real_path or file.source.path for file in changes}
    on_disk = [path for file, path in paths.items() if os.path.isabs(path) and file.source.cell is None]
    # Neither tool changes a file outside the folder in which it runs.
    outside = directory and not all(PurePath(path).is_relative_to(directory) for path in on_disk)
    root = os.path.commonpath([os.path.dirname(path) for path in on_disk]) if outside else directory
    notes, parts = [f"# Apply this in {os.path.relpath(root, directory)}\n"] if outside else [], []
    for file, text in changes.items():
        path = os.path.relpath(paths[file], root) if root and paths[file] in on_disk else paths[file]
        name = PurePath(path).as_posix() if file.source.cell is None else f"In[{file.source.cell}]"
        try:
            hunks = list(_hunks(file, text.removesuffix("\n").split("\n")))
        except LookupError:
            return None
        end = "\t" * (" " in name)  # which tells patch where the name ends
        parts += [f"--- a/{name}{end}\n+++ b/{name}{end}\n", *(hunk for hunk, _ in hunks)] if hunks else []
        notes += [_NO_CONTEXT_NOTE for _, is_anchored in hunks if not is_anchored]
    return "".join([*dict.fromkeys(notes), *parts]) if parts else None


def _hunks(file: SourceFile, new: list[str]) -> Iterator[tuple[str, bool]]:
    """Each with whether git can place it: it takes a hunk with no line after it for the end of the file."""
    changes = [
        each[1:] for each in difflib.SequenceMatcher(None, file.lines, new, False).get_opcodes() if each[0] != "equal"
    ]
    groups: list[list[tuple[int, int, int, int]]] = []
    for change in changes:
        between = range(groups[-1][-1][1], change[0]) if groups else None
        if between is not None and len(between) <= 2 * _CONTEXT and len(_known(file, between)) == len(between):
            groups[-1].append(change)
        else:
            groups.append([change])
    used = 0  # two hunks must not share a line
    for group in groups:
        before = _known(file, range(group[0][0] - 1, max(group[0][0] - _CONTEXT, used) - 1, -1))[::-1]
        after = _known(file, range(group[-1][1], group[-1][1] + _CONTEXT))
        first, used = group[0][0] - len(before), group[-1][1] + len(after)
        lines, position = [" " + line for line in before], group[0][0]
        for start, end, new_start, new_end in group:
            lines += [" " + line for line in _known(file, range(position, start))]
            lines += _replacement(file, range(start, end), new[new_start:new_end])
            position = end
        lines += [" " + line for line in after]
        old_size, new_size = (sum(line[0] != other for line in lines) for other in "+-")
        new_first = group[0][2] - len(before)
        head = f"@@ -{first + bool(old_size)},{old_size} +{new_first + bool(new_size)},{new_size} @@\n"
        body = "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)
        yield head + body, bool(after) or used == len(file.lines)


def _known(file: SourceFile, indices: range) -> list[str]:
    """These lines, up to the first that cannot serve as context."""
    return list(itertools.takewhile(bool, (file.as_saved(index + 1) or "" for index in indices)))


def _replacement(file: SourceFile, indices: range, new: list[str]) -> list[str]:
    old = _known(file, indices)
    beside = old or _known(file, range(indices.start, indices.start + 1))
    if len(old) < len(indices):
        raise LookupError
    ending = "\r\n" if beside and beside[0].endswith("\r\n") else "\n"
    added = [line + ending for line in new]
    if added and old and not old[-1].endswith("\n"):
        added[-1] = new[-1]
    if added and indices.start == 0 and file.source.byte_order_mark:
        if not old:  # the mark must stay in front, so the first line changes too
            raise LookupError
        added[0] = f"\ufeff{added[0]}"
    return [*("-" + line for line in old), *("+" + line for line in added)]
