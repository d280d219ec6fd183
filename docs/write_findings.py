"""Writes findings.md from the rules' declarations and docstrings. Run it with `make docs`."""

import inspect
import re
from pathlib import Path

from gpuwatch.analysis.rules.registry import Family, all_rules

PAGE = Path(__file__).with_name("findings.md")
INTRODUCTION = """\
# Findings

<!-- `make docs` writes this page from the rules' docstrings. -->

Each finding has an id, which you see in `findings.json` and can pass to `--ignore`. A finding needs proof from the run
itself, and one cause gives one finding. Crashes and wrong training come first. The others are sorted by the GPU time
that they cost. "(diff)" means that the finding comes with a change to your own lines, if that change is mechanical.
"""
ABOUT = {
    Family.DATA_PARALLEL: "These findings need no GPU. A [dry run](dry-run.md) finds them too.",
    Family.PLACEMENT: "These findings say on which devices the model ran. A [dry run](dry-run.md) finds them too.",
    Family.SETUP: "These findings are about the machine and its settings.",
    Family.TIMING: """\
These findings say what the host did while a GPU had nothing to do. They need a GPU. The proof is always idle time in
the [ledger](how-it-works.md#the-ledger). That time must be lost on two or more occasions, it must be clearly larger
than the sampling error, and it must reach one of these shares:

- 10% of the whole loop, or of its training steps. A cost that ends within the first quarter and the first 10 s is
  warm-up, and does not count.
- 25% of the later part of the run, for a fault that begins late.
- 25% of evaluation, and 5% of the whole loop.

From 50% the finding is `critical`. The estimated speed-up is `1 / (1 - share)`. It is lower where the CPU cores cannot
deliver that much.""",
    Family.DISTRIBUTED: "These findings are about the ranks of a distributed job.",
    Family.ENDINGS: "These findings say why a run did not finish.",
}


def section(rule):
    parts = re.split(r"^(Cause|Proof|Fix): ", inspect.getdoc(rule.find), flags=re.MULTILINE)[1:]
    assert parts[::2] == ["Cause", "Proof", "Fix"], f"the docstring of {rule.id} needs a Cause, a Proof and a Fix"
    items = dict(zip(parts[::2], parts[1::2], strict=True))
    if rule.gives_way_to:
        items["Left out if there is"] = ", ".join(f"[{id}](#{id})" for id in rule.gives_way_to) + "."
    bullets = (f"- **{name}:** " + text.strip().replace("\n", "\n  ") for name, text in items.items())
    return "\n".join([f"### {rule.id}", *bullets])


def page():
    blocks = [INTRODUCTION.strip()]
    for family in Family:
        rules = sorted((rule for rule in all_rules().values() if rule.family is family), key=lambda rule: rule.id)
        blocks += [f"## {family.heading}", ABOUT[family], *map(section, rules)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
