"""A run's folder, and the marker files through which its processes coordinate."""

import hashlib
import os
import re
import tempfile
import time
from pathlib import Path

from gpuwatch.errors import GpuwatchError

SUFFIX = ".gpuwatch"
REPORTS = Path("reports")
REPORT_HTML = "report.html"
FINDINGS_JSON = "findings.json"
_RECORDING = "recording"
_RUN_MARKER = "run-"


def recording_folder(run: Path) -> Path:
    return run / _RECORDING


def make_recording_folder(run: Path) -> Path:
    """Only its owner may read it. The report beside it is what is meant for sharing."""
    run.mkdir(parents=True, exist_ok=True)
    recording_folder(run).mkdir(mode=0o700, exist_ok=True)
    return recording_folder(run)


def recordings(run: Path) -> list[Path]:
    return list(recording_folder(run).glob(f"*{SUFFIX}"))


def recorded_pids(run: Path) -> set[int]:
    return {int(match[1]) for path in recordings(run) if (match := re.match(r"script-(\d+)-", path.name))}


def file_name(text: str, limit: int = 60) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._")[:limit] or "run"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def timestamp() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def open_run(run: Path, run_id: str) -> Path:
    """Makes `run` the folder of this run id, or joins it if it already is. Returns its absolute path."""
    marker = _RUN_MARKER + digest(run_id)
    try:
        if run.exists() and not run.is_dir():
            raise GpuwatchError(f"the output folder {run} is a file")
        # The outputs are looked for first: a launcher of the same job writes them only after its marker.
        has_outputs = (run / REPORT_HTML).exists() or (run / FINDINGS_JSON).exists() or bool(recordings(run))
        if has_outputs and not (recording_folder(run) / marker).exists():
            raise FolderTakenError(run)
        make_recording_folder(run)
        tempfile.TemporaryFile(dir=run).close()
        made = claim(run, marker)
        if any(other.name != marker for other in claims(run, _RUN_MARKER)):
            if made:
                release(run, marker)
            raise FolderTakenError(run)
    except OSError as error:
        raise unwritable(run, error) from None
    return run.resolve()


def open_new_run(reports: Path, script: str, run_id: str) -> Path:
    """Opens reports/<script>-<time>, with a number behind it if another run began in the same second."""
    stem = f"{file_name(script)}-{timestamp()}"
    run, attempt = reports / stem, 1
    while True:
        try:
            run.mkdir(parents=True)
        except OSError as error:
            if not run.exists():
                raise unwritable(run, error) from None
            attempt += 1
            run = reports / f"{stem}-{attempt}"
        else:
            return open_run(run, run_id)


def claim(run: Path, name: str) -> bool:
    """Returns True only for the first process that asks."""
    try:
        (recording_folder(run) / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def refresh(run: Path, name: str) -> None:
    (recording_folder(run) / name).touch()


def age(marker: Path) -> float:
    """Uses the file system's clock, which may be another machine's."""
    clock = marker.with_name("clock")
    clock.touch()
    return clock.stat().st_mtime - marker.stat().st_mtime


def take_over(run: Path, name: str, seconds: float) -> bool:
    """Takes over a claim that was not refreshed for that long, because its process was killed."""
    abandoned = age(recording_folder(run) / name) > seconds
    if abandoned:
        refresh(run, name)
    return abandoned


def release(run: Path, name: str) -> None:
    (recording_folder(run) / name).unlink(missing_ok=True)


def claims(run: Path, prefix: str) -> list[Path]:
    return list(recording_folder(run).glob(f"{prefix}*"))


def replace_file(path: Path, content: str | bytes, private: bool = False) -> None:
    """Replaces it atomically, since several processes may write a report while someone reads it."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        descriptor = open_descriptor(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        with open(descriptor, "wb") as file:
            file.write(content if isinstance(content, bytes) else content.encode(errors="replace"))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_descriptor(path: Path, flags: int, mode: int = 0o600) -> int:
    """Avoids descriptors 0 to 2. If stderr is closed, C libraries still write their warnings to number 2."""
    descriptors = [os.open(path, flags | getattr(os, "O_BINARY", 0), mode)]
    while descriptors[-1] <= 2:
        descriptors.append(os.dup(descriptors[-1]))
    for low in descriptors[:-1]:
        os.close(low)
    return descriptors[-1]


class FolderTakenError(GpuwatchError):
    def __init__(self, run: Path) -> None:
        super().__init__(f"{run} already holds another run: choose another output folder")


def unwritable(run: Path, error: OSError) -> GpuwatchError:
    return GpuwatchError(f"cannot write to the output folder {run}: {error.strerror}")
