"""What the docs say about the rules is true."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_of_findings_is_what_the_rules_say():
    assert runpy.run_path(ROOT / "docs/write_findings.py")["page"]() == (ROOT / "docs/findings.md").read_text()
