"""No rank makes progress."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import ids, ranks_named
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
    facts = [
        (
            f"{words.sentence(ranks_named(programs))}: "
            f"{'waiting' if waits else 'not in a collective, but'}{at(programs[0].location_of(frame))}"
            f"{f', in {words.code(programs[0].line_of(frame))}' if frame else ''}, after "
            f"{words.count(evidence.steps(programs[0]), 'step')}."
        )
        for (frame, waits), programs in ordered[:6]
    ]
    gone = [each.program for each in samples if each not in present]
    facts += [f"{words.sentence(ranks_named(gone))} had already ended."] * bool(gone)
    facts += [f"Nothing was recorded of {words.numbered('rank', job.missing_ranks)}."] * bool(job.missing_ranks)
    (frame, _), odd = ordered[0]
    location = odd[0].location_of(frame)
    yield Finding(
        id="hang",
        severity="critical",
        devices=ids(board for each in samples for board in evidence.hardware.used(each.program)),
        title=f"No rank has made progress for {words.duration(quiet)}; {ranks_named(odd)} "
        f"{'stands' if len(odd) == 1 else 'stand'}{at(location) or ' still'}.",
        evidence=facts,
        fix="Every rank must call the same collectives in the same order. Look for one under `if rank == 0`, and for "
        "ranks with different numbers of batches.",
        location=location,
        span=(since, since + quiet),
        explains_crash=job.outcome == "crashed",
        corrupts_training=True,
    )
