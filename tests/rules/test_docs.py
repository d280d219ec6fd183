"""What the docs say about the rules is true."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

from gpuwatch.recording.facts import NONE, Loader
from gpuwatch.report import palette
from support.builder import Builder, user

ROOT = Path(__file__).parents[2]
NEW_ID = "too-many-workers"


def test_the_page_of_findings_is_what_the_rules_say():
    assert runpy.run_path(ROOT / "docs/write_findings.py")["page"]() == (ROOT / "docs/findings.md").read_text()


def record(folder, workers):
    run = Builder(cores=4)
    run.add(Loader(id=0, stack=run.stack((user(12, "DataLoader(rows)"),)), loop_stack=NONE, workers=workers))
    run.train(10).write(folder)


def test_the_example_rule_needs_only_its_one_file(lab):
    page = (ROOT / "docs/extending.md").read_text()
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (path,) = re.findall(r"save it as `(gpuwatch/analysis/rules/\S+\.py)`", page)
    shutil.copytree(ROOT / "gpuwatch", lab.folder / "gpuwatch")
    shutil.copy(ROOT / "docs/write_findings.py", lab.folder)
    record(lab.folder / "out", workers=5)
    record(lab.folder / "healthy", workers=4)

    def report(*words):
        return lab.gpuwatch("report", *words, env={"PYTHONPATH": str(lab.folder)})

    assert f"no finding {NEW_ID!r}" in report("out", "--ignore", NEW_ID).stderr
    lab.write(code, path, prelude="")

    assert (report("out").returncode, report("healthy").returncode) == (0, 0)
    (finding,) = lab.findings()["findings"]
    assert (finding["id"], finding["severity"], finding["location"]["line"]) == (NEW_ID, "info", 12)
    assert (finding["measurements"], lab.findings("healthy")["findings"]) == ({"workers": 5, "cores": 4}, [])

    html = (lab.folder / "out/report.html").read_text()
    (colour,) = re.findall(rf'gw-swatch" style="[^"]*(#\w{{6}})"></span><a href="#finding-{NEW_ID}"', html)
    assert colour == palette.look_of("device-order").colour != palette.GREY  # another rule of its family

    ignored = json.loads(report("out", "--ignore", NEW_ID, "--format", "json").stdout)
    assert (ignored["findings"], ignored["ignored"]) == ([], [NEW_ID])

    lab.command(sys.executable, "write_findings.py", check=True)
    setup = (lab.folder / "findings.md").read_text().split("\n## Setup\n")[1].split("\n## ")[0]
    assert f"### {NEW_ID}\n- **Cause:** a DataLoader starts more workers" in setup
