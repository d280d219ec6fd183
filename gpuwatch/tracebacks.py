"""Keeps gpuwatch's wrappers out of the script's tracebacks."""

import os

OWN_FOLDER = os.path.dirname(__file__) + os.sep


def drop_own_frames(error: BaseException) -> None:
    """Call this before a bare `raise`. From Python 3.11 on, that does not put the catching frame back."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        entry.tb_next = kept
        if not entry.tb_frame.f_code.co_filename.startswith(OWN_FOLDER):
            kept = entry
    error.__traceback__ = kept
