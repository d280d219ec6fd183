"""Applies every rule, keeps one finding for each root cause, and puts the most important first."""

from gpuwatch.analysis.diagnosis import Finding
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.rules.registry import Order, Rule, all_rules
from gpuwatch.recording.sources import CAPTURE


def find_all(run: MeasuredRun) -> tuple[list[Finding], dict[str, Exception]]:
    """Also returns the error of each rule that failed. Only that rule's findings are lost."""
    findings, errors = [], {}
    failed_sources = {source for process in run.job.processes for source in process.failures}
    for rule in all_rules().values():
        if failed_sources.isdisjoint((CAPTURE, *rule.family.needs, *rule.needs)):
            try:
                findings += _apply(rule, run)
            except Exception as error:
                errors[rule.id] = error
    return root_causes(findings), errors


def _apply(rule: Rule, run: MeasuredRun) -> list[Finding]:
    """Processes that have the same fault on the same line share one finding."""
    by_place: dict[object, Finding] = {}
    for arguments in [(run, process) for process in run.job.processes] if rule.each_process else [(run,)]:
        for finding in rule.find(*arguments):
            first = by_place.setdefault(finding.location and finding.location.place, finding)
            first.id, first.devices = rule.id, list(dict.fromkeys(first.devices + finding.devices))
    return list(by_place.values())


def root_causes(findings: list[Finding]) -> list[Finding]:
    rules, present = all_rules(), {finding.id for finding in findings}
    findings = [finding for finding in findings if present.isdisjoint(rules[finding.id].gives_way_to)]
    for finding in list(findings):
        if merge := rules[finding.id].merge:
            findings = merge(finding, findings)
    return sorted(findings, key=_importance)


def _importance(finding: Finding) -> tuple[object, ...]:
    order = all_rules()[finding.id].order
    ends_the_run = finding.explains_crash or order == Order.STOPS_THE_RUN
    share = finding.share or (1.0 if finding.severity == "critical" else 0.05)
    gpus_lost = finding.measurements.get("gpus_lost", max(len(finding.devices), 1) * share)
    harm = not finding.explains_crash, not ends_the_run, order == Order.IS_THE_CRASH, not finding.corrupts_training
    return *harm, finding.severity == "info", order == Order.LAST, -gpus_lost
