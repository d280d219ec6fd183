"""No rank makes progress."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import boards_used, ids, ranks_named
from gpuwatch.analysis.standing import last_alive, last_progress, standing
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import Frame

_QUIET_SECONDS = {True: 5.0, False: 8.0}  # by whether every rank waits in a collective
_STUCK = 0.8


def hang(evidence: Evidence) -> Iterator[Finding]:
    job = evidence.job
    samples = [evidence.samples[program] for program in job.ranks.values()]
    if not samples or job.outcome == "finished":
        return
    since = max(map(last_progress, samples))
    present = [each for each in samples if last_alive(each) > since + _QUIET_SECONDS[True] / 2]
    if not present:
        return
    quiet = max(map(last_alive, present)) - since
    standings = {each.program: standing(each, since) for each in present}
    stuck = all(each.share >= _STUCK and not each.may_progress for each in standings.values())
    waiting = [program for program, each in standings.items() if each.waits_for_peers]
    steps = samples[0].phases.steps
    usual = float(np.diff(steps.times).max()) if steps and len(steps.times) > 1 else 0.0
    if not stuck or not waiting or quiet < max(_QUIET_SECONDS[len(waiting) == len(present)], 2 * usual):
        return
    places: dict[tuple[Frame | None, bool], list[Program]] = defaultdict(list)
    for program, each in standings.items():
        places[program.user_frame(each.stack), each.waits_for_peers].append(program)
    # The odd one out is the likely cause: a rank that is not waiting, or else the smallest group.
    ordered = sorted(places.items(), key=lambda pair: (pair[0][1], len(pair[1])))
    facts = [_where_they_stand(evidence, programs, frame, waits) for (frame, waits), programs in ordered[:6]]
    if gone := [each.program for each in samples if each not in present]:
        facts.append(f"{words.sentence(ranks_named(gone))} had already ended.")
    if job.missing_ranks:
        facts.append(f"Nothing was recorded of {words.numbered('rank', job.missing_ranks)}.")
    (frame, _), odd = ordered[0]
    location = odd[0].location_of(frame)
    stand = f"{ranks_named(odd)} {words.agreeing(len(odd), 'stands', 'stand')}{at(location) or ' still'}"
    yield Finding(
        id="hang",
        severity="critical",
        devices=ids(boards_used(evidence, job.ranks.values())),
        title=f"No rank has made progress for {words.duration(quiet)}; {stand}.",
        evidence=facts,
        fix="Every rank must call the same collectives in the same order. "
        "Look for one under `if rank == 0`, and for ranks with different numbers of batches.",
        location=location,
        span=(since, since + quiet),
        explains_crash=job.outcome == "crashed",
    )


def _where_they_stand(evidence: Evidence, ranks: list[Program], frame: Frame | None, waits: bool) -> str:
    first, state = ranks[0], "waiting" if waits else "outside any collective,"
    place = f" at {first.location_of(frame)}, in {words.code(first.line_of(frame))}" if frame else " in a library"
    steps = words.count(evidence.steps(first), "step")
    return f"{words.sentence(ranks_named(ranks))}: {state}{place}, after {steps}."
