"""No process makes progress."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gpuwatch.analysis import words
from gpuwatch.analysis.activities import Activity
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.hangs import Hang
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import boards_used, ids, quote_line, ranks_named
from gpuwatch.analysis.words import at
from gpuwatch.ranges import from_ranges
from gpuwatch.recording.facts import Frame, Loader

_SAME_COLLECTIVES = (
    "Every rank must call the same collectives in the same order. "
    "Look for one under `if rank == 0`, and for ranks with different numbers of batches."
)
_FIND_THE_OTHER_SIDE = (
    "Find out what that line waits for, such as a thread or a process that has ended, a lock, or a file. "
    "Give the wait a timeout, so that it raises an error and does not wait for ever."
)
_DDP_COLLECTIVES = {"gradients": "DDP's all-reduce of gradients", "buffers": "DDP's broadcast of buffers"}
_WORKERS = (
    "A worker of the DataLoader sends no batch. Run once with `num_workers=0` to see where the dataset stops, "
    "and pass `timeout=` so that the loader raises an error."
)


def hang(evidence: Evidence) -> Iterator[Finding]:
    job, found = evidence.job, evidence.hang
    if found is None:
        return
    places: dict[tuple[Frame | None, bool], list[Program]] = defaultdict(list)
    for program, each in found.standings.items():
        places[program.user_frame(each.stack), program in found.waiting].append(program)
    # The odd one out is the likely cause: a rank that is not waiting, or else the smallest group.
    ordered = sorted(places.items(), key=lambda pair: (pair[0][1], len(pair[1])))
    facts = [_where_they_are(evidence, found, programs, frame) for (frame, _), programs in ordered[:6]]
    if gone := [program for program in job.ranks.values() if program not in found.standings]:
        facts.append(f"{words.sentence(ranks_named(gone))} had already ended.")
    if job.missing_ranks:
        facts.append(f"Nothing was recorded of {words.numbered('rank', job.missing_ranks)}.")
    (frame, _), odd = ordered[0]
    location, seconds = odd[0].location_of(frame), words.duration(found.seconds)
    if job.ranks:
        stuck = f"{ranks_named(odd)} {words.agreeing(len(odd), 'is', 'are')} stuck{at(location)}"
        title = f"No rank has made progress for {seconds}; {stuck}."
        facts += _how_the_ranks_differ(list(job.ranks.values()))
    else:
        title = f"The script has made no progress for {seconds}; it is stuck{at(location)}."
    if any(found.standings[program].gpu_has_work for program in found.waiting):
        facts.append("A GPU that waits in NCCL reads 100% busy in nvidia-smi, although it computes nothing.")
    if not found.waiting:
        facts.append("In that time it used almost no CPU, moved no data, and had nothing queued on a GPU.")
    # If a signal ended another rank first, these only wait for it.
    came_first = job.death is None or job.death.program in found.standings
    yield Finding(
        id="hang",
        severity="critical",
        devices=ids(boards_used(evidence, job.programs)),
        title=title,
        evidence=facts,
        fix=_fix(found, odd[0]),
        location=location,
        span=(found.since, found.since + found.seconds),
        explains_crash=job.outcome == "crashed" and came_first and job.crashed in (None, *found.standings),
    )


def _where_they_are(evidence: Evidence, found: Hang, programs: list[Program], frame: Frame | None) -> str:
    first, stood = programs[0], found.standings[programs[0]]
    who = words.sentence(ranks_named(programs)) if first.world > 1 else "The script"
    state = "stuck" if first.world == 1 else "stuck outside any collective"
    if first in found.waiting:
        series = max(first.events_of("meeting"), key=lambda events: events.times[-1], default=None)
        name = series.series.label.split()[0] if series else ""
        latest = f" (its latest collective is {_DDP_COLLECTIVES.get(name, f'`{name}`')})" if name else ""
        state = f"waiting for {'its GPU, which waits for ' * stood.blocked_by_gpu}the other ranks{latest}"
    place = quote_line(first, frame) if frame else f"`{first.stack(stood.stack)[-1].function}`, in a library"
    return f"{who}: {state}, after {words.count(evidence.steps(first), 'step')}, at {place}."


def _how_the_ranks_differ(ranks: list[Program]) -> Iterator[str]:
    counts: dict[tuple[str, str], dict[Program, int]] = defaultdict(dict)
    for program in ranks:
        for events in program.events_of("meeting"):
            counts[events.series.label, events.series.ranks][program] = events.total
    for (label, members), by_rank in list(counts.items())[:8]:
        in_group = [program for program in ranks if program.rank in from_ranges(members)]
        by_count: dict[int, list[Program]] = defaultdict(list)
        for program in in_group:
            by_count[by_rank.get(program, 0)].append(program)
        if len(by_count) > 1:
            name = label.split()[0]
            what = {"gradients": "Backward passes that reduce gradients", "buffers": "Broadcasts of DDP's buffers"}
            each = (f"{count:,} on {ranks_named(programs)}" for count, programs in sorted(by_count.items()))
            yield f"{what.get(name, f'Calls of `{name}`')}: {words.listing(each)}."


def _fix(found: Hang, program: Program) -> str:
    if program in found.waiting:
        return _SAME_COLLECTIVES
    has_workers = any(loader.workers for loader in program.log.all(Loader))
    fix = (
        _WORKERS if has_workers and found.standings[program].activity == Activity.DATA_LOADING else _FIND_THE_OTHER_SIDE
    )
    return f"The other ranks wait for rank {program.rank}. {fix}" if found.waiting else fix
