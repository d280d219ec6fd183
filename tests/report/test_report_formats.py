import io
import json
import re
import subprocess
import sys

import pytest
import sample_runs
from markdown_it import MarkdownIt
from msgspec.structs import replace

from gpuwatch.analysis.diagnose import diagnose
from gpuwatch.analysis.diagnosis import Diagnosis
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.printable import one_line
from gpuwatch.report import wording
from gpuwatch.report.formats.json import render_json
from gpuwatch.report.formats.markdown import render_markdown
from gpuwatch.report.formats.trace import render_trace
from gpuwatch.report.html import render_html, render_inline
from gpuwatch.report.terminal import print_verdict
from support.builder import Builder

CRASH = "The script crashed with RuntimeError"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def trace_events(run: Diagnosis, kind: str) -> list[dict]:
    return [event for event in json.loads(render_trace(run))["traceEvents"] if event["ph"] == kind]


def markdown_structure(run: Diagnosis) -> set[str]:
    blocks = MARKDOWN.parse(render_markdown(run))
    return {token.tag or token.type for block in blocks for token in [block, *(block.children or [])]}


def test_json_has_the_documented_fields() -> None:
    document = json.loads(render_json(sample_runs.broken()))
    assert (document["schema"], document["virtual"]) == (1, False)
    device = {"label": "cuda:1", "host": "node0", "busy_share": 0.0, "idle_by_cause": {"wrapper-bypassed": 1.0}}
    assert device.items() <= document["devices"][1].items()
    finding = document["findings"][0]
    assert {"id": "wrapper-bypassed", "severity": "critical", "devices": ["cuda:1"]}.items() <= finding.items()
    assert finding["location"] == {"file": "train.py", "line": 88, "function": "train_epoch"}


def test_json_has_null_for_what_was_not_measured() -> None:
    document = json.loads(render_json(sample_runs.dry()))
    assert document["virtual"] is True
    assert {(device["busy_share"], device["idle_by_cause"]) for device in document["devices"]} == {(None, None)}


@pytest.mark.parametrize("name", sample_runs.RUNS)
def test_json_keeps_text_exact_and_leaves_the_bulk_out(name: str) -> None:
    run = sample_runs.RUNS[name]()
    text = render_json(run)
    assert json.loads(text)["headline"] == run.headline
    assert text.isascii()
    assert not [key for key in ("excerpt", "flame", "timeline", "utilization") if f'"{key}"' in text]


def test_trace_has_counters_and_slices_in_microseconds() -> None:
    run = sample_runs.broken()
    assert {"utilization", "memory", "idle: input-starved"} <= {event["name"] for event in trace_events(run, "C")}
    slices = {(event["cat"], event["name"], event["ts"], event["dur"]) for event in trace_events(run, "X")}
    assert ("phase", "start-up", 0, 6_000_000) in slices
    assert ("stall", "input-starved", 22_000_000, 400_000) in slices
    assert ("finding", "input-starved", 20_000_000, 10_000_000) in slices


def test_trace_skips_missing_readings() -> None:
    run = sample_runs.broken()
    first = min(event["ts"] for event in trace_events(run, "C") if event["name"] == "utilization")
    assert first == run.timeline.times[2] * 1e6


def test_trace_of_a_dry_run_says_so_and_has_no_utilization() -> None:
    run = sample_runs.dry()
    assert {event["name"] for event in trace_events(run, "C")} == {"module calls"}
    assert "GPU 1 (virtual)" in [event["args"]["name"] for event in trace_events(run, "M")]


def test_markdown_shows_code_as_code() -> None:
    html = MARKDOWN.render(render_markdown(sample_runs.broken()))
    assert "<td>idle 100%</td>" in html
    assert "<code>model.module.encode()</code>" in html
    assert '<code class="language-diff">--- a/train.py' in html


@pytest.mark.parametrize(
    ("name", "sections", "built_from_the_data"),
    [
        ("healthy", [], "| GPU 1 | busy 95% |"),
        ("broken", [sample_runs.BYPASSED.title, sample_runs.STARVED.title], "**warning**, `input-starved`"),
        ("dry", [sample_runs.BYPASSED.title, "Host time"], "2 x Virtual GPU"),
        ("crashed", [CRASH, sample_runs.crashed().findings[0].title], "Expected one device\n```"),
        ("cpu_only", [sample_runs.NO_DRIVER.title, "Host time"], "backward 42%, forward 31%"),
        ("many_ranks", ["Every rank waits for rank 0"], "64 x NVIDIA A100"),
    ],
)
def test_markdown_has_the_sections_of_each_kind_of_run(
    name: str, sections: list[str], built_from_the_data: str
) -> None:
    text = render_markdown(sample_runs.RUNS[name]())
    assert re.findall("^### (.*)", text, re.MULTILINE) == [*sections, "The machine"]
    assert built_from_the_data in text
    assert ("**Fix:**" in text) == (name != "healthy")


def test_markdown_of_a_run_with_no_data_has_only_its_headline_and_its_state() -> None:
    assert render_markdown(sample_runs.empty()) == "## gpuwatch: No data.\n\n`true` still running after 0 s.\n"


def in_a_terminal(run: Diagnosis) -> str:
    print_verdict(run, file := io.StringIO())
    return file.getvalue()


@pytest.mark.parametrize("render", [render_markdown, render_json, render_html, render_inline, in_a_terminal])
@pytest.mark.parametrize("virtual_gpus", [0, 1])
def test_every_format_says_once_that_a_run_was_a_dry_run(render, virtual_gpus: int) -> None:
    """From a recording, since a made-up diagnosis would bring these words with it."""
    recording = Builder(gpus=0, virtual_gpus=virtual_gpus).train(10).build()
    assert render(diagnose(Job([recording]))).count("was a dry run") == virtual_gpus


def test_users_text_adds_no_markdown_structure() -> None:
    run = sample_runs.hostile()
    own = {"h2", "h3", "p", "blockquote", "ul", "li", "table", "thead", "tbody", "tr", "th", "td", "strong", "code"}
    assert markdown_structure(run) <= own | {"inline", "text"}
    html = MARKDOWN.render(render_markdown(run))
    assert "<code>&lt;b&gt;code | here&lt;/b&gt;</code></td>" in html
    inlines = [child for block in MARKDOWN.parse(render_markdown(run)) for child in block.children or []]
    assert one_line(run.command) in [token.content for token in inlines if token.type == "code_inline"]


@pytest.mark.parametrize(
    "note", ["1. one", "2) two", "- dash", "+ plus", "---", "# hash", "    indented", "~~~", "__init__ of a_b"]
)
def test_users_text_starts_no_markdown_block(note: str) -> None:
    html = MARKDOWN.render(render_markdown(replace(sample_runs.empty(), notes=[note])))
    assert f"<p>{note.strip()}</p>" in html


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0, "0 s"), (0.00042, "0.42 ms"), (0.9999, "1 s"), (84.26, "84.3 s"), (600, "10 min"), (7199, "2 h 0 min")],
)
def test_durations(seconds: float, expected: str) -> None:
    assert wording.duration(seconds) == expected


def test_a_small_share_and_an_unknown_one_differ_from_zero() -> None:
    assert [wording.percent(share) for share in (0, 0.001, None)] == ["0%", "<1%", "not measured"]


def test_reports_load_no_heavy_library() -> None:
    script = (
        "import sys, gpuwatch.report.html, gpuwatch.report.terminal, gpuwatch.report.formats.json;"
        "print({'torch', 'pandas', 'plotly'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
