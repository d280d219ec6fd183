"""A run as pandas DataFrames, for questions that the report does not answer."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from gpuwatch.analysis.diagnosis import Diagnosis
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.activities import Activity
from gpuwatch.analysis.timing.phases import PHASE_NAMES, Phase
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.facts import CPU

_COLUMNS = {
    "findings": ["id", "severity", "devices", "title", "fix", "location", "share", "speedup"],
    "devices": ["id", "host", "uuid", "name", "card_index", "state", "busy_share", "memory_peak", "module_calls"],
    "ledger": ["device", "entry", "share"],
    "module_calls": ["rank", "module", "kind", "device", "calls", "shape", "wrapper", "location"],
    "utilization": ["device", "time", "percent"],
    "readings": ["device", "time", "percent", "memory", "power", "clock", "reasons", "sm_activity"],
    "steps": ["rank", "step", "time"],
    "probes": ["rank", "time", "seconds", "late", "phase", "activity", "location", "asked", "empty"],
}


def tables(job: Job, diagnosis: Diagnosis) -> dict[str, pd.DataFrame]:
    run = MeasuredRun(job)
    gpus, samples = run.inventory.gpus, list(run.samples.values())
    steps = [(each.process.rank, each.phases.steps) for each in samples if each.phases.steps]
    rows: dict[str, list[Any]] = {
        "findings": [[getattr(finding, name) for name in _COLUMNS["findings"]] for finding in diagnosis.findings],
        "devices": [[getattr(gpu, name) for name in _COLUMNS["devices"]] for gpu in diagnosis.devices],
        "ledger": [(gpu.id, *entry) for gpu in diagnosis.devices for entry in (gpu.ledger or {}).items()],
        "module_calls": [row for process in run.job.processes for row in _calls(process)],
    }
    columns: dict[str, list[dict[str, Any]]] = {
        "utilization": [{"device": g.id, "time": g.utilization[0], "percent": 100 * g.utilization[1]} for g in gpus],
        "readings": [
            {"device": g.id} | {k: v.astype(float) for k, v in g.readings.items()} for g in gpus if g.readings
        ],
        "steps": [{"rank": rank, "step": events.counts, "time": events.times} for rank, events in steps],
        "probes": list(map(_samples, samples)),
    }
    frames = {name: pd.DataFrame(table, columns=_COLUMNS[name]) for name, table in rows.items()}
    for name, parts in columns.items():
        filled = [frame for part in parts if len(frame := pd.DataFrame(part, columns=_COLUMNS[name]))]
        frames[name] = pd.concat(filled, ignore_index=True) if filled else pd.DataFrame(columns=_COLUMNS[name])
    return frames


def _calls(process: Process) -> Iterable[tuple[Any, ...]]:
    for call in process.calls:
        site = call.site
        device = f"cuda:{site.device}" if site.device >= 0 else "cpu" if site.device == CPU else None
        wrapper, location = process.wrappers.get(site.wrapper), process.stacks.locate(site.stack)
        module = process.modules.name(site.module), process.modules.kind(site.module)
        caller = wrapper and wrapper.kind, location and str(location)
        yield process.rank, *module, device, call.count, site.shape, *caller


def _samples(samples: Samples) -> dict[str, Any]:
    stacks, rows = np.unique(samples.stack, return_inverse=True)
    locations = [(location := samples.process.stacks.locate(stack)) and str(location) for stack in stacks.tolist()]
    return {
        **samples.table,
        "rank": samples.process.rank,
        "seconds": samples.seconds,
        "phase": np.array([PHASE_NAMES.get(phase, "steady") for phase in Phase], object)[samples.phase],
        "activity": np.array([activity.label for activity in Activity], object)[samples.activity],
        "location": np.array(locations, object)[rows],
    }
