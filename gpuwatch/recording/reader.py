"""Reads a run's files: whole, torn or damaged. It runs nothing from them and opens no file that they name."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from gpuwatch.errors import GpuwatchError
from gpuwatch.recording import sources
from gpuwatch.recording.batches import DTYPES, LOST_FRAME, BatchReader, version_of
from gpuwatch.recording.contents import Recording, select
from gpuwatch.recording.facts import NONE, CallSite, Fact, Frame, Missing, Module, ProcessInfo
from gpuwatch.recording.folder import SUFFIX
from gpuwatch.recording.format import STACK_SAMPLES, TRANSIENT_FACTS, VERSION, Batch
from gpuwatch.recording.summary import Summary, summarize

#: The most that is read in full. Analysis takes about three times as much memory.
DETAIL_BYTES = 512 << 20


def read_run(run: Path, last: float | None = None) -> list[Recording]:
    """Every process under `run`, oldest first. Folders that were copied into it count too.

    With `last`, and in a run too large to hold, only that many seconds at the end are read in full.
    """
    try:
        files = _find_files(run)
        total = sum(path.stat().st_size for path in files)
        if last is None and total <= DETAIL_BYTES:
            recordings = {path: Recording(BatchReader(path)) for path in files}
        else:
            recordings = _read_the_end({path: summarize(path) for path in files}, last, DETAIL_BYTES / total)
    except OSError as error:
        raise GpuwatchError(f"cannot read {error.filename or run}: {error.strerror}") from None
    usable = [recording for recording in recordings.values() if recording.facts.all(ProcessInfo)]
    if not usable:
        damaged = any(recording.facts.all(Missing) for recording in recordings.values())
        raise GpuwatchError(f"{run} holds no recording" + " that can be read: its files are damaged" * damaged)
    for path, recording in recordings.items():
        if not recording.facts.all(ProcessInfo):
            _recover_process_info(path, recording, usable)
    return sorted(map(_drop_broken_references, usable), key=lambda recording: recording.info.started)


def _find_files(run: Path) -> list[Path]:
    if not run.is_dir():
        raise GpuwatchError(f"{run} is not a run's folder" if run.exists() else f"no such run: {run}")
    # A file's name is unique, so a second file of that name is a copy, perhaps an earlier one.
    found = sorted((path.stat().st_size, path) for path in run.rglob(f"*{SUFFIX}") if _may_be_a_recording(path))
    files = list({path.name: path for _, path in found}.values())
    versions = [version_of(path) or 0 for path in files]
    if files and min(versions) > VERSION:  # on one file among others, a higher number is a damaged byte
        raise GpuwatchError(f"{run} is in format {min(versions)} and this gpuwatch reads up to {VERSION}: upgrade it")
    return files


def _may_be_a_recording(path: Path) -> bool:
    """macOS puts a `._` file beside each one that it copies."""
    return path.is_file() and not path.is_symlink() and not path.name.startswith("._")


def _read_the_end(summaries: dict[Path, Summary], last: float | None, affordable_share: float) -> dict[Path, Recording]:
    first_facts = (fact for summary in summaries.values() for fact in summary.facts[:1])
    starts = [fact.started for fact in first_facts if isinstance(fact, ProcessInfo)]
    end = max(summary.time for summary in summaries.values())
    whole = end - min(starts, default=end)
    seconds = min(last or whole, affordable_share * whole)
    if seconds >= whole:
        return {path: Recording(BatchReader(path)) for path in summaries}
    recordings = {path: _read_since(path, summary, end - seconds) for path, summary in summaries.items()}
    for recording in recordings.values():
        recording.too_large = last is None or last > seconds
    return recordings


def _read_since(path: Path, summary: Summary, since: float) -> Recording:
    def batches() -> Iterator[Batch]:
        yield Batch(summary.time, summary.facts, summary.tables)
        reader = BatchReader(path, summary.offset_before(since))
        for batch in reader:
            if reader.offset > summary.offset:  # the job has gone on, and this may refer to what the summary lacks
                return
            if batch.time >= since:
                facts: list[Fact] = [fact for fact in batch.facts if isinstance(fact, TRANSIENT_FACTS)]
                tables = {name: rows for name, rows in batch.tables.items() if name not in ("nodes", "calls")}
                yield Batch(batch.time, facts, tables)

    recording = Recording(batches())
    recording.since = since
    # The summary counts the module calls of the whole run. It also has the last step of a job that has hung since.
    tables, events = recording.tables, recording.tables["marks"]
    calls = [(recording.last_written, site, *totals) for site, totals in summary.calls.items()]
    earlier = [(time, key, count) for key, (time, count) in summary.last_marks.items() if key not in events["series"]]
    tables["calls"] = _table("calls", calls)
    tables["marks"] = {name: np.append(values, events[name]) for name, values in _table("marks", earlier).items()}
    return recording


def _table(name: str, rows: Sequence[tuple[float, ...]]) -> dict[str, np.ndarray]:
    columns = DTYPES[name].names or ()
    types = {column: float if column == "time" else DTYPES[name][column] for column in columns}
    return {column: np.array([row[n] for row in rows], types[column]) for n, column in enumerate(columns)}


def _recover_process_info(path: Path, recording: Recording, usable: list[Recording]) -> None:
    """Only the first batch says whose file it is. Its name says enough if the run had one host."""
    role, _, pid = path.name.partition("-")
    times = [table["time"][0] for table in recording.tables.values() if len(table.get("time", ()))]
    sibling = usable[0].info
    if times and role in ("script", "launcher") and len({each.info.host for each in usable}) == 1:
        digits = pid.partition("-")[0]
        info = replace(sibling, role=role, pid=int(digits) if digits.isdigit() else 0, started=min(times))
        recording.facts[ProcessInfo] = [info]
        usable.append(recording)
    elif recording.facts.all(Missing):
        why = f"{path.name} could not be read, and was skipped"
        usable[0].facts.setdefault(Missing, []).append(Missing(what=sources.DAMAGED, why=why, failed=role == "script"))


def _drop_broken_references(recording: Recording) -> Recording:
    """A row may refer to something that was lost with a damaged batch."""
    nodes, samples, calls = (recording.tables[name] for name in ("nodes", STACK_SAMPLES, "calls"))
    frames = recording.facts.all(Frame)
    lost = (nodes["parent"] >= np.arange(len(nodes["parent"]))) | (nodes["parent"] < NONE)
    lost |= (nodes["frame"] >= len(frames)) | (nodes["frame"] < 0)
    lost |= np.isin(nodes["frame"], [number for number, frame in enumerate(frames) if not frame.line])
    if lost.any():
        recording.facts[Frame] = [*frames, LOST_FRAME]
        for node in range(int(lost.argmax()), len(lost)):  # a stack with a gap could blame the wrong line
            lost[node] = lost[node] or (nodes["parent"][node] != NONE and lost[nodes["parent"][node]])
        nodes["parent"][lost], nodes["frame"][lost] = NONE, len(frames)
    intact = np.append(~lost, False)
    stacks = np.where((samples["stack"] >= 0) & (samples["stack"] < len(lost)), samples["stack"], NONE)
    samples["stack"] = np.where(intact[stacks], stacks, NONE)
    samples["module"][~np.isin(samples["module"], list(recording.facts.by_id(Module)))] = NONE
    recording.tables["calls"] = select(calls, np.isin(calls["site"], list(recording.facts.by_id(CallSite))))
    return recording
