"""Runs a command under capture, and samples the GPUs from outside its processes."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpuwatch.errors import log
from gpuwatch.launch import settings
from gpuwatch.launch.child import Child
from gpuwatch.recording import notes, sources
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
    has_hung: Callable[[], bool] = lambda: False,
) -> Outcome:
    """`has_hung` is asked about a job that was told to stop and has not."""
    presence, address = Presence(run), notes.new_address(run)
    child = Child(command, settings.child_environment(str(run), run_id, virtual_gpus, address), directory)
    # Imported only now, so that the script need not wait for it.
    import msgspec

    from gpuwatch.capture.core.clock import now
    from gpuwatch.capture.core.process_info import describe_process
    from gpuwatch.capture.core.recorder import Recorder
    from gpuwatch.capture.host.host_memory import watch_host_memory
    from gpuwatch.capture.nvml.sampler import NvmlSampler
    from gpuwatch.masking.text import mask_text
    from gpuwatch.recording.facts import Ended, Killed, Missing

    def record_notes() -> None:
        for note in notes.collect(address):
            fact = msgspec.convert(note, Killed | Missing)  # type: ignore[arg-type, var-annotated]
            if isinstance(fact, Missing):
                fact.why = mask_text(fact.why)
            recorder.add(fact)

    try:
        process = describe_process(run_id, "launcher", command, virtual_gpus)
        process.started = min(process.started, child.started)
        recorder = Recorder(run, process)
        recorder.keep_summary()
        recorder.before_flush(sources.WRITING, presence.refresh)
        recorder.poll(sources.EXCEPTION, record_notes)
        watch_host_memory(recorder)
        recorder.start()
        sampler = None if virtual_gpus else NvmlSampler(recorder)
        is_recording = True
    except Exception as error:
        log(f"the GPUs are not recorded ({error}). The training is not affected.")
        is_recording = False
    code = child.wait(stop_after, has_hung)
    if is_recording:
        ended = Ended(time=now(), exit_code=code, stopped=child.was_asked_to_stop(code))
        if sampler:
            sampler.wait_beside_other_processes()
        recorder.close(ended)
    child.restore_signals()
    return Outcome(0 if child.timed_out else code, presence.leave())
