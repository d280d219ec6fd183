"""The HTML report, the HTML comparison and the fragment for notebooks."""

import base64
import functools
import gzip
import hashlib
import textwrap
from collections import Counter
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from gpuwatch.analysis.diagnosis import Comparison, Diagnosis, Finding, GpuSummary, Host, Location
from gpuwatch.printable import printable
from gpuwatch.report import charts, module_tree, palette, wording
from gpuwatch.report.text import code_spans, diff_lines


def render_html(diagnosis: Diagnosis) -> str:
    timeline = charts.timeline_data(diagnosis)
    scripts = [_static("copy.js"), _static("modules.js"), _static("flame.js")]
    packed_scripts = {}
    if timeline:
        scripts.append(_static("timeline.js"))
        packed_scripts["plotly"] = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    return _render("report.html", diagnosis=diagnosis, timeline=timeline, scripts=scripts, packed=packed_scripts)


def render_comparison_html(comparison: Comparison) -> str:
    return _render("comparison.html", comparison=comparison, scripts=[_static("copy.js")], packed={})


def render_inline(diagnosis: Diagnosis) -> str:
    """A fragment with no script, whose styles apply only to itself."""
    return _render("inline.html", diagnosis=diagnosis)


def _render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(context)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuwatch.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_value,
    )
    environment.filters.update(prose=_prose, script_json=_script_json, script_hash=_script_hash, pack=_pack)
    environment.globals.update(
        wording=wording,
        palette=palette,
        static=_static,
        flame_data=charts.flame_data,
        diff_lines=diff_lines,
        excerpt=_excerpt,
        anchors=_anchors,
        anchor_for=_anchor_for,
        module_tree=module_tree,
        alike_hosts=_alike_hosts,
        local_time=_local_time,
    )
    return environment


def _static(name: str) -> Markup:
    return Markup((files("gpuwatch.report") / "static" / name).read_text(encoding="utf-8"))


def _pack(script: str) -> Markup:
    """Halves plotly, which is most of the page's size, and lets the page show before the browser parses it."""
    return Markup(base64.b64encode(gzip.compress(script.encode(), compresslevel=1, mtime=0)).decode())


def _printable_value(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value))


def _prose(text: str) -> Markup:
    parts = code_spans(printable(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if is_code else part for part, is_code in parts)


def _script_json(data: object) -> Markup:
    """JSON that cannot end the script element that holds it. Unlike Jinja's `tojson`, it writes NaN as null."""
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))


def _script_hash(script: str) -> Markup:
    """Names a script in the Content-Security-Policy, under which no other can run."""
    return Markup(f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'")


def _excerpt(location: Location) -> list[tuple[int, str]]:
    """Without blank lines at its ends, or the indentation that all its lines share."""
    lines = textwrap.dedent("\n".join(text.rstrip().replace("\n", " ") for _, text in location.excerpt)).split("\n")
    numbered = [(number, line) for (number, _), line in zip(location.excerpt, lines, strict=False)]
    filled = [location.line, *(number for number, line in numbered if line)]
    return [(number, line) for number, line in numbered if min(filled) <= number <= max(filled)]


def _anchors(findings: list[Finding]) -> list[str]:
    """An element id for each finding: "finding-host-work", then "finding-host-work-2"."""
    seen: Counter[str] = Counter()
    anchors = []
    for finding in findings:
        seen[finding.id] += 1
        anchors.append(f"finding-{finding.id}" + (f"-{seen[finding.id]}" if seen[finding.id] > 1 else ""))
    return anchors


def _anchor_for(gpu: GpuSummary, findings: list[Finding]) -> str | None:
    """Of the finding behind the GPU's sentence. Several can share its id; one that names this GPU comes first."""
    candidates = [pair for pair in zip(_anchors(findings), findings, strict=True) if pair[1].id == gpu.finding]
    candidates.sort(key=lambda pair: gpu.id not in pair[1].devices)
    return candidates[0][0] if candidates else None


def _alike_hosts(hosts: list[Host]) -> list[list[Host]]:
    by_facts: dict[frozenset[tuple[str, str]], list[Host]] = {}
    for host in hosts:
        by_facts.setdefault(frozenset(host.facts.items()), []).append(host)
    return list(by_facts.values())


def _local_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp).astimezone():%Y-%m-%d %H:%M %Z}"
