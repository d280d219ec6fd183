"""Lets the launchers or ranks of one job find their folder, and see who is last, through files alone."""

import contextlib
import os
import time
from pathlib import Path

from gpuwatch.recording import folder

_LIVE, _VERDICT = "live-", "verdict-"
_STALE_SECONDS = 15.0


class Presence:
    """A marker that stays fresh while its process takes part in a run."""

    def __init__(self, run: Path) -> None:
        self._run, self._name = run, _LIVE + os.urandom(6).hex()
        self.refresh()

    def refresh(self) -> None:
        with contextlib.suppress(OSError):  # the writer reports trouble with the folder
            folder.refresh(self._run, self._name)

    def leave(self, at_once: bool = False) -> bool:
        """Returns whether this process should give the verdict: the last to leave, or the first that cannot wait."""
        try:
            folder.release(self._run, self._name)
            if not at_once and anyone_live(self._run):
                return False
            # Numbered, so that a launcher that joins after the others have left gives a fuller one.
            return folder.claim(self._run, f"{_VERDICT}{len(folder.recordings(self._run))}")
        except OSError:
            return True


def anyone_live(run: Path) -> bool:
    for marker in folder.claims(run, _LIVE):
        with contextlib.suppress(FileNotFoundError):
            if folder.age(marker) < _STALE_SECONDS:
                return True
    return False


def is_over(run: Path) -> bool:
    return bool(folder.recordings(run)) and not anyone_live(run)


def shared_default_folder(reports: Path, script: str, job: str) -> Path:
    """The same reports/<script>-<time> for every rank of a job, although each reads the clock at another time."""
    try:
        reports.mkdir(parents=True, exist_ok=True)
        generation = 0
        while True:
            # The first rank to come leaves its choice in a note. A later job with the same address takes the next note.
            note = reports / ".jobs" / f"{folder.digest(job)}-{generation}"
            note.parent.mkdir(exist_ok=True)
            name = f"{folder.file_name(script)}-{folder.timestamp()}-{folder.digest(note.name)[:4]}"
            with contextlib.suppress(FileExistsError), note.open("x") as file:
                file.write(name)
            run = reports / folder.file_name(_read_when_written(note), limit=200)
            if not is_over(run) and (run.exists() or time.time() - note.stat().st_mtime < _STALE_SECONDS):
                return run
            generation += 1
    except OSError as error:
        raise folder.unwritable(reports, error) from None


def _read_when_written(note: Path) -> str:
    deadline = time.monotonic() + 2
    while not (text := note.read_text()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return text
