"""findings.json: the diagnosis without what only a picture needs."""

import json
from typing import Any

import msgspec
from msgspec.structs import asdict

from gpuwatch.analysis.diagnosis import Crash, Diagnosis, Finding, RankRow

SCHEMA = 1


def render_json(diagnosis: Diagnosis) -> str:
    host_time = diagnosis.host_time
    document = {
        "schema": SCHEMA,
        "virtual": diagnosis.virtual,
        "headline": diagnosis.headline,
        "command": diagnosis.command,
        "started": diagnosis.started,
        "seconds": diagnosis.seconds,
        "judged_from": diagnosis.judged_from,
        "outcome": diagnosis.outcome,
        "exit_code": diagnosis.exit_code,
        "notes": diagnosis.notes,
        "unjudged": diagnosis.unjudged,
        "devices": diagnosis.devices,
        "findings": [_without_excerpt(finding) for finding in diagnosis.findings],
        "ignored": diagnosis.ignored,
        "crash": _without_excerpt(diagnosis.crash) if diagnosis.crash else None,
        "pace": diagnosis.pace,
        "ranks": [_without_excerpt(row) for row in diagnosis.ranks],
        "host_time": {"activities": host_time.activities, "lines": host_time.lines} if host_time else None,
        "outside_loop": diagnosis.outside_loop,
        "hosts": diagnosis.hosts,
        "not_measured": diagnosis.not_measured,
    }
    # Through msgspec, which writes NaN as null, and then to ASCII, which is safe for any stream or terminal.
    return json.dumps(json.loads(msgspec.json.encode(document)), indent=2) + "\n"


def _without_excerpt(located: Finding | Crash | RankRow) -> dict[str, Any]:
    place = located.location
    location = {"file": place.file, "line": place.line, "function": place.function} if place else None
    return asdict(located) | {"location": location}
