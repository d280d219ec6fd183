import re

import pytest
import sample_runs
from msgspec.structs import replace

from gpuwatch.analysis.diagnosis import FlameNode
from gpuwatch.report import charts, palette
from gpuwatch.report.html import render_comparison_html, render_html, render_inline


def wide_flame() -> FlameNode:
    frames = [FlameNode(f"function_{index} (package/module.py:12)", index, "host-work", True) for index in range(3000)]
    return FlameNode("all", sum(frame.seconds for frame in frames), "host-work", False, frames)


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("broken", "answer findings modules timeline idle machine"),
        ("healthy", "answer modules timeline idle machine"),
        ("crashed", "answer findings modules machine"),
        ("dry", "answer findings modules timeline host machine"),
        ("cpu_only", "answer findings modules host machine"),
        ("many_ranks", "answer findings modules timeline idle ranks machine"),
        ("empty", "answer"),
    ],
)
def test_sections_come_in_order_and_every_link_has_its_target(name: str, sections: str) -> None:
    html = render_html(sample_runs.RUNS[name]())
    assert re.findall(r'<section id="(\w+)"', html) == sections.split()
    assert set(re.findall(r'href="#([^"]+)"', html)) <= set(re.findall(r' id="([^"]+)"', html))
    assert not re.search(r"[> ]None[< ]", html)


def test_findings_with_one_id_get_an_anchor_each_and_a_gpu_links_to_its_own() -> None:
    on_gpu_1 = replace(sample_runs.STARVED, devices=["cuda:1"])
    html = render_html(replace(sample_runs.broken(), findings=[on_gpu_1, sample_runs.STARVED]))
    assert re.findall(r'href="#([^"]+)">See the fix', html) == ["finding-input-starved-2"]
    assert re.findall(r'id="(finding-[^"]+)"', html) == ["finding-input-starved", "finding-input-starved-2"]


def test_page_with_no_timeline_leaves_plotly_out() -> None:
    assert len(render_html(sample_runs.cpu_only())) < 100_000


def test_largest_page_stays_under_8_mb() -> None:
    run = sample_runs.largest()
    flame = wide_flame()
    run = replace(run, groups=[replace(group, idle_flame=flame) for group in run.groups])
    assert len(render_html(run).encode()) < 8e6


def test_a_cut_flame_keeps_its_widest_frames() -> None:
    frames = charts.flame_data(wide_flame())["frames"]
    assert len(frames) == charts.MAX_FRAMES
    assert [frame.label.split()[0] for frame in frames[:3]] == ["all", "function_2999", "function_2998"]
    assert frames[2].start == frames[1].width


def test_a_series_with_no_reading_gets_no_lane() -> None:
    run = sample_runs.dry()
    for group in run.groups:
        group.track.utilization = [None] * len(run.timeline.times)
    assert charts.timeline_data(run)["measures"] == ["module calls"]


def test_bars_start_with_busy_and_leave_zeros_out() -> None:
    ledger = {"start-up": 0.5, "host-work": 0.1, "gc-pause": 0.0, "input-starved": 0.3, "busy": 0.1}
    assert [cause for cause, _ in palette.in_bar_order(ledger)] == ["busy", "input-starved", "host-work", "start-up"]


def test_inline_fragment_has_no_script_and_keeps_its_styles_to_itself() -> None:
    html = render_inline(sample_runs.broken())
    assert not re.search(r"<script|<button| id=| href=", html)
    styles = re.sub(r"/\*.*?\*/", "", html.split("<style>")[1].split("</style>")[0], flags=re.DOTALL)
    selectors = [part.strip() for rule in re.findall(r"([^{}]+)\{", styles) for part in rule.split(",")]
    assert all(re.match(r"@media|(div)?\.gpuwatch", selector) for selector in selectors)
    assert all(part in html for part in ("gw-bar", "model.module.encode(images)", "+loader = DataLoader"))


def test_every_page_of_a_dry_run_draws_no_busy_time() -> None:
    run = sample_runs.dry()
    for html in (render_html(run), render_inline(run), render_comparison_html(sample_runs.comparison(run, run))):
        assert not re.search(r"busy (<b>)?\d", html)
    assert re.search(r"busy (<b>)?\d", render_html(sample_runs.broken()))


def test_users_text_stays_text_on_every_page() -> None:
    run = sample_runs.hostile()
    for html in (render_html(run), render_inline(run), render_comparison_html(sample_runs.comparison(run, run))):
        assert "&lt;img src=x" in html
        assert not re.search("<img|<b>code|<!--|[\x1b\x07\u202e]", html)


def test_comparison_sets_the_prediction_beside_the_result() -> None:
    html = render_comparison_html(sample_runs.comparison(remaining=[sample_runs.STARVED]))
    assert all(part in html for part in ("<b>2.7x</b>", "<b>2.4x</b>", "2.52x to 2.90x", "Fixed", "Still there"))
