"""The scripts of tests/cases, each with one planted fault or none, and how a verdict on them is graded."""

from pathlib import Path

import msgspec

CASES = Path(__file__).parents[1] / "cases"
# The models of the other groups are tiny, so on a GPU they are also launch-bound, which is true and beside the point.
_TIMED_GROUPS = ("timing", "endings")
_TIMING_FINDINGS = {"launch-bound", "host-work", "host-sync", "slow-copy", "input-starved", "communication-bound"}


def read_cases(*groups):
    cases = msgspec.toml.decode((CASES / "cases.toml").read_bytes())
    return {name: case for name, case in cases.items() if not groups or case["group"] in groups}


def mistake(name, fixed, diagnosis):
    """What is wrong with the verdict on a case, or None."""
    case = read_cases()[name]
    findings = [each for each in diagnosis.findings if each.severity != "info"]
    # With or without gpuwatch, torch sometimes aborts in a script that ends right after a backward pass.
    findings = [each for each in findings if "while Python was shutting down" not in each.title]
    if case["group"] not in _TIMED_GROUPS:
        findings = [each for each in findings if each.id not in _TIMING_FINDINGS]
    ids = [each.id for each in findings]
    if fixed or "finding" not in case:
        if diagnosis.outcome != "finished" or diagnosis.unjudged:
            return f"it did not end well: {diagnosis.headline}"
        return f"false alarm: {ids}" if ids else None
    if ids[:1] != [case["finding"]]:
        return f"wanted {case['finding']} first, got {ids}: {diagnosis.headline}"
    first, lines = findings[0], (CASES / f"{name}.py").read_text().splitlines()
    in_script = first.location is not None and first.location.file.endswith(f"{name}.py")
    if "lines" in case and not (in_script and any(text in lines[first.location.line - 1] for text in case["lines"])):
        return f"blames the wrong line: {first.location}"
    text = " ".join([first.title, *first.evidence, first.fix])
    missing = [word for word in case.get("names", []) if word not in text]
    return f"does not name {missing}" if missing else None
