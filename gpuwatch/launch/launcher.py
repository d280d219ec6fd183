"""Runs a command under capture, and samples the cards from outside its processes."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from gpuwatch.errors import say
from gpuwatch.launch import settings
from gpuwatch.launch.child import Child
from gpuwatch.recording.presence import Presence


class Outcome(NamedTuple):
    exit_code: int
    is_last: bool  # of the launchers that share the run


def launch(
    command: list[str],
    run: Path,
    run_id: str,
    virtual_gpus: int = 0,
    stop_after: float | None = None,
    directory: Path | None = None,
) -> Outcome:
    presence = Presence(run)
    child = Child(command, settings.child_environment(str(run), run_id, virtual_gpus), directory)
    # Imported only now, so that the script need not wait for it.
    from gpuwatch.capture.cards import CardSampler
    from gpuwatch.capture.process import describe_process, now
    from gpuwatch.capture.recorder import WRITING, Recorder
    from gpuwatch.recording.facts import Ended

    recorder = None
    try:
        process = describe_process(run_id, "launcher", command, virtual_gpus)
        process.started = min(process.started, child.started)
        recorder = Recorder(run, process)
        recorder.before_flush(WRITING, presence.refresh)
        recorder.start()
        if not virtual_gpus:
            CardSampler(recorder)
    except Exception as error:
        say(f"the cards are not recorded ({error}). The training is not affected.")
    code = child.wait(stop_after)
    if recorder:
        recorder.close(Ended(time=now(), exit_code=code, stopped=child.timed_out or (child.signalled and code != 0)))
    child.restore_signals()
    return Outcome(0 if child.timed_out else code, presence.leave())
