"""The verdict, the comparison and the machine, short enough for the end of a training log."""

from typing import TextIO

from rich.text import Text

from gpuwatch.analysis.diagnosis import Comparison, Crash, Diagnosis, Finding, HostTime, Location, RankRow
from gpuwatch.report import wording
from gpuwatch.report.console import Printer
from gpuwatch.report.text import diff_lines, split_lines

_SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "dim"}
_STATE_STYLES = {"working": "", "idle": "bold red", "hidden": "dim", "unknown": "yellow"}
_DIFF_STYLES = {"header": "dim", "added": "green", "removed": "red", "context": ""}
_HOST_ACTIVITIES = 5
_HOST_LINES = 3


def print_verdict(diagnosis: Diagnosis, file: TextIO) -> None:
    out = Printer(file)
    _headline(out, diagnosis.headline)
    _groups(out, diagnosis)
    if diagnosis.crash:
        _crash(out, diagnosis.crash)
    _findings(out, diagnosis)
    _ranks(out, wording.ranks_worth_showing(diagnosis))
    if diagnosis.host_time:
        _host_time(out, diagnosis.host_time)
    _notes(out, wording.notes(diagnosis))


def print_comparison(comparison: Comparison, file: TextIO) -> None:
    out = Printer(file)
    _headline(out, comparison.headline)
    rows = [
        [f"{change.title} busy", wording.percent(change.before), wording.percent(change.after)]
        for change in comparison.busy
        if (change.before, change.after) != (None, None)
    ]
    if comparison.before.pace or comparison.after.pace:
        rows.append(["Step time", wording.step_time(comparison.before.pace), wording.step_time(comparison.after.pace)])
    _table(out, ["", "Before", "After"], rows)

    achieved = ", ".join(filter(None, [wording.achieved_speedup(comparison), wording.speedup_interval(comparison)]))
    gains = [[out.plain("Speed-up achieved"), out.plain(achieved, "bold")]]
    if comparison.predicted_speedup is not None:
        gains.append([out.plain("Speed-up predicted"), out.plain(wording.speedup(comparison.predicted_speedup))])
    _block(out, gains)

    changes = [
        [
            out.plain(label, "green" if label == "Fixed" else _SEVERITY_STYLES[finding.severity]),
            _brief(out, finding.title, finding),
        ]
        for label, findings in wording.finding_changes(comparison).items()
        for finding in findings
    ]
    _block(out, changes)
    _notes(out, wording.comparison_notes(comparison))


def print_machine(diagnosis: Diagnosis, file: TextIO) -> None:
    out = Printer(file)
    _headline(out, diagnosis.headline)
    for host in diagnosis.hosts:
        facts = [("Host", host.name), *host.facts.items()]
        _block(out, [[out.plain(name, "dim"), out.plain(value)] for name, value in facts])
        rows = [
            [
                wording.cuda_index(gpu),
                wording.card_index(gpu),
                gpu.name,
                wording.memory_use(gpu, diagnosis.virtual),
                gpu.status,
            ]
            for gpu in diagnosis.devices
            if gpu.host == host.name
        ]
        _table(out, ["CUDA index", "nvidia-smi", "Name", "Memory", "Status"], rows)
    _findings(out, diagnosis, brief_info=False)
    _block(out, [[out.plain("Not measured:", "dim"), out.prose(reason)] for reason in diagnosis.not_measured])
    _notes(out, wording.notes(diagnosis))


def _headline(out: Printer, headline: str) -> None:
    out.line(out.prose(headline, "bold"))


def _block(out: Printer, rows: list[list[Text]]) -> None:
    if rows:
        out.gap()
        out.rows(rows)


def _table(out: Printer, header: list[str], rows: list[list[str]]) -> None:
    """Leaves out the columns that hold nothing."""
    columns = [
        [out.plain(name, "dim"), *map(out.plain, cells)]
        for name, *cells in zip(header, *rows, strict=True)
        if any(cells)
    ]
    _block(out, [list(row) for row in zip(*columns, strict=True)])


def _groups(out: Printer, diagnosis: Diagnosis) -> None:
    rows = [
        [
            out.plain(group.title, "bold") + out.plain(" (outlier)" if group.outlier else "", "yellow"),
            out.plain(group.typical.status, _STATE_STYLES[group.typical.state]),
            out.prose(
                f"see {group.typical.finding} below" if group.typical.sentence_is_title else group.typical.sentence
            ),
        ]
        for group in diagnosis.groups
    ]
    _block(out, rows)


def _crash(out: Printer, crash: Crash) -> None:
    out.gap()
    place = f" at {crash.location}" if crash.location else ""
    out.line(out.plain(wording.crash_title(crash) + place, "bold red"))
    lines = split_lines(crash.message) if crash.message else []
    # Python has just printed all of it. An error re-raised from a replica or a worker has its cause at the end.
    for line in lines if len(lines) <= 3 else [lines[0], "...", lines[-1]]:
        out.line(out.plain(line), indent=2)


def _findings(out: Printer, diagnosis: Diagnosis, brief_info: bool = True) -> None:
    briefs = []
    for finding in diagnosis.findings:
        in_headline = diagnosis.headline_quotes == "finding" and finding is diagnosis.findings[0]
        if brief_info and finding.severity == "info":
            gist = finding.fix if in_headline else finding.title
            briefs.append([out.plain("info", "dim"), _brief(out, gist, finding)])
        else:
            _finding(out, finding, diagnosis, in_headline)
    _block(out, briefs)


def _brief(out: Printer, gist: str, finding: Finding) -> Text:
    place = f", {finding.location}" if finding.location else ""
    return out.prose(gist) + out.plain(f" ({finding.id}{place})", "dim")


def _finding(out: Printer, finding: Finding, diagnosis: Diagnosis, in_headline: bool) -> None:
    out.gap()
    tags = ", ".join([finding.id, *wording.consequences(finding)])
    out.line(out.plain(finding.severity.upper(), _SEVERITY_STYLES[finding.severity]) + out.plain(f"  {tags}", "dim"))
    if not in_headline:
        out.line(out.prose(finding.title, "bold"), indent=2)
    if finding.location:
        out.verbatim(_source_line(out, finding.location), indent=2)
    for fact in finding.evidence:
        out.line(out.prose(fact), indent=2, label=out.plain("- ", "dim"))
    if finding.fix:
        out.line(out.prose(finding.fix), indent=2, label=out.plain("Fix: ", "bold green"))
    if finding.diff:
        for line, role in diff_lines(finding.diff):
            out.verbatim(out.plain(line.expandtabs(4), _DIFF_STYLES[role]), indent=4)
    if gain := wording.gain(finding, diagnosis.virtual):
        out.line(out.plain(gain), indent=2)


def _source_line(out: Printer, location: Location) -> Text:
    source = dict(location.excerpt).get(location.line, "").strip()
    return out.plain(str(location), "underline") + out.plain(f"  {source}" if source else "", "cyan")


def _ranks(out: Printer, ranks: list[RankRow]) -> None:
    rows = [
        [
            row.title,
            row.state,
            wording.steps(row),
            wording.percent(row.waiting_share),
            " at ".join(str(part) for part in (row.activity, row.location) if part),
        ]
        for row in ranks
    ]
    _table(out, ["Ranks", "State", "Steps", "Waiting", "Last seen"], rows)


def _host_time(out: Printer, host_time: HostTime) -> None:
    activities = wording.largest_first(host_time.activities)[:_HOST_ACTIVITIES]
    summary = ", ".join(f"{activity} {wording.percent(share)}" for activity, share in activities)
    out.gap()
    out.line(out.plain(summary), label=out.plain("Host time (not GPU time): ", "bold"))
    rows = [
        [out.plain(wording.percent(line.share).rjust(4)), out.plain(line.activity, "dim"), out.prose(line.label)]
        for line in host_time.lines[:_HOST_LINES]
    ]
    out.rows(rows, indent=2)


def _notes(out: Printer, notes: list[str]) -> None:
    _block(out, [[out.prose(note, "dim")] for note in notes])
