"""The verdict in GitHub-flavoured Markdown, to paste in a forum or an issue."""

import re
from collections.abc import Iterable, Iterator

from gpuwatch.analysis.diagnosis import Diagnosis, Finding, HostTime, Location
from gpuwatch.printable import one_line, printable
from gpuwatch.report import wording
from gpuwatch.report.text import code_spans

_MARKUP = re.compile(r"[\\`*\[\]<>&#~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain
_BLOCK_MARKER = re.compile(r"^(\d*)([-+=.)])(?=\s|\2|$)")


def render_markdown(diagnosis: Diagnosis) -> str:
    return "\n\n".join(filter(None, _blocks(diagnosis))) + "\n"


def _blocks(diagnosis: Diagnosis) -> Iterator[str]:
    yield f"## gpuwatch: {_prose(diagnosis.headline)}"
    pace = f"; {_plain(wording.throughput(diagnosis.pace))}" if diagnosis.pace else ""
    yield f"{_code(diagnosis.command)} {wording.outcome(diagnosis)}{pace}."
    yield from (f"> {_prose(note)}" for note in wording.notes(diagnosis))
    groups = [[_plain(g.title), _plain(g.typical.status), _prose(g.typical.sentence)] for g in diagnosis.groups]
    yield _table(["GPU", "Status", "Why"], groups)
    if crash := diagnosis.crash:
        yield f"### {_plain(wording.crash_title(crash))}"
        yield _fence(crash.message, "text")
        yield from _source(crash.location)
    for finding in diagnosis.findings:
        yield from _finding(finding, diagnosis.virtual)
    ranks = [
        [
            _plain(row.title),
            _plain(row.state),
            wording.steps(row),
            _plain(wording.percent(row.waiting_share)),
            f"{_plain(row.activity)} {_code(str(row.location or ''))}",
        ]
        for row in wording.ranks_worth_showing(diagnosis)
    ]
    yield _table(["Ranks", "State", "Steps", "Waiting", "Last seen"], ranks)
    if diagnosis.host_time:
        yield from _host_time(diagnosis.host_time)
    yield from _machine(diagnosis)


def _finding(finding: Finding, virtual: bool) -> Iterator[str]:
    yield f"### {_prose(finding.title)}"
    yield ", ".join([f"**{finding.severity}**", _code(finding.id), *wording.consequences(finding)])
    yield from _source(finding.location)
    yield _bullets(map(_prose, finding.evidence))
    if finding.fix:
        yield f"**Fix:** {_prose(finding.fix)}"
    yield _fence(finding.diff or "", "diff")
    yield _plain(wording.gain(finding, virtual))


def _source(location: Location | None) -> Iterator[str]:
    if location:
        yield f"At {_code(str(location))}"
        yield _fence(dict(location.excerpt).get(location.line, "").strip(), "python")


def _host_time(host_time: HostTime) -> Iterator[str]:
    yield "### Host time"
    shares = ", ".join(
        f"{name} {wording.percent(share)}" for name, share in wording.largest_first(host_time.activities)
    )
    yield f"{wording.HOST_TIME_CAVEAT} By activity: {_plain(shares)}."
    lines = [
        [_plain(wording.percent(line.share)), _plain(line.activity), _prose(line.label)] for line in host_time.lines
    ]
    yield _table(["Share", "Activity", "Line"], lines)


def _machine(diagnosis: Diagnosis) -> Iterator[str]:
    """Each distinct fact once, without host names or UUIDs: this text is meant to be public."""
    names = [gpu.name for gpu in diagnosis.devices]
    facts = [f"{names.count(name)} x {name}" for name in dict.fromkeys(names)]
    facts += dict.fromkeys(f"{name}: {value}" for host in diagnosis.hosts for name, value in host.facts.items())
    lines = [*map(_plain, facts), *(f"Not measured: {_prose(reason)}" for reason in diagnosis.not_measured)]
    if lines:
        yield "### The machine"
        yield _bullets(lines)


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(header: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _prose(text: str) -> str:
    line = "".join(_code(part) if is_code else _plain(part) for part, is_code in code_spans(text.strip()))
    return _BLOCK_MARKER.sub(r"\1\\\2", line)


def _code(text: str) -> str:
    if not text:
        return ""
    ticks = _ticks_around(text, at_least=1)
    space = " " if "`" in text else ""
    return f"{ticks}{space}{one_line(text)}{space}{ticks}"


def _fence(text: str, language: str) -> str:
    if not text:
        return ""
    ticks = _ticks_around(text, at_least=3)
    body = printable(text).rstrip("\n")
    return f"{ticks}{language}\n{body}\n{ticks}"


def _ticks_around(text: str, at_least: int) -> str:
    """More backticks than any run inside, so that the text cannot close its own fence."""
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])
