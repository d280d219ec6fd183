"""The pages in headless Chromium with the network off. Any console error or request fails the test that caused it."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import sample_runs
from msgspec.structs import replace
from playwright.sync_api import Browser, Page, expect, sync_playwright

from gpuwatch.analysis.diagnosis import Timeline
from gpuwatch.printable import one_line
from gpuwatch.report.html import render_comparison_html, render_html

CHROMIUM = shutil.which("chromium")
PHONE = {"width": 375, "height": 740}
PATIENCE_MS = 30_000  # for plotly on a loaded machine

pytestmark = pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="no chromium on PATH")

Visit = Callable[..., Page]


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    assert CHROMIUM, "CI needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser: Browser, tmp_path: Path) -> Iterator[Visit]:
    path = tmp_path / "report.html"
    problems: list[str] = []

    def open_page(html: str, **options: Any) -> Page:
        path.write_text(html, encoding="utf-8")
        page = browser.new_page(offline=True, **{"viewport": {"width": 1280, "height": 720}, **options})
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert problems == []


def without_timeline(name: str = "broken") -> str:
    """Loads in a tenth of the time."""
    return render_html(replace(sample_runs.RUNS[name](), timeline=Timeline()))


def lane_titles(page: Page) -> list[str]:
    titles = page.locator("#timeline-chart .annotation-text")
    titles.first.wait_for(timeout=PATIENCE_MS)
    return [" ".join(title.split()) for title in titles.all_text_contents()]


def time_range(page: Page) -> list[float]:
    return page.evaluate("document.getElementById('timeline-chart').layout.xaxis.range")


def shown_modules(page: Page) -> list[str]:
    return page.locator(".module-map tbody tr:visible th > b").all_text_contents()


def scrolls_sideways(page: Page) -> bool:
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


def test_answer_is_on_the_first_screen_without_javascript(visit: Visit) -> None:
    page = visit(render_html(sample_runs.broken()), java_script_enabled=False)
    expect(page.locator("h1")).to_contain_text("GPU 1 sat idle")
    for part in (page.locator("h1"), page.locator("#answer .gw-bar").last, page.get_by_text("idle 100%").first):
        box = part.bounding_box()
        assert box and box["height"] > 0 and box["y"] + box["height"] < 720
    expect(page.locator(".gw-guilty").first).to_contain_text("model.module.encode(images)")
    expect(page.locator("button:visible")).to_have_count(0)


def test_timeline_is_drawn_and_zooms_to_a_finding(visit: Visit) -> None:
    page = visit(render_html(sample_runs.broken()))
    expected = {"start-up", "GPU 1 utilization and idle causes (idle 100%)", "GPU 1 no module calls observed"}
    assert expected <= set(lane_titles(page))
    assert page.locator("#timeline-chart .js-fill[d*='H']").count() >= 6

    page.locator("#finding-input-starved").get_by_text("Show on the timeline").click()
    expect(page.locator("#timeline h2")).to_be_in_viewport()
    assert time_range(page) == [19.5, 30.5]

    page.emulate_media(color_scheme="dark")
    expect(page.locator("#timeline-chart .annotation-text").last).to_have_css("fill", "rgb(226, 230, 235)")
    page.select_option("#timeline-measure", "memory")
    assert [title for title in lane_titles(page) if "GPU" in title] == ["GPU 0 memory", "GPU 1 memory"]
    assert time_range(page) == [19.5, 30.5]

    page.get_by_text("Whole run", exact=True).click()
    assert time_range(page) == [0, 60]


def test_dry_run_draws_no_utilization(visit: Visit) -> None:
    page = visit(render_html(sample_runs.dry()), viewport=PHONE, color_scheme="dark")
    assert [title for title in lane_titles(page) if "GPU" in title] == [
        "GPU 0 module calls observed",
        "GPU 1 no module calls observed",
    ]
    expect(page.locator("#answer .gw-bar")).to_have_count(0)
    expect(page.locator("#host .frames button").first).to_have_text("all")
    assert not scrolls_sideways(page)


def test_64_ranks_fold_and_the_outlier_is_named(visit: Visit) -> None:
    page = visit(render_html(sample_runs.many_ranks()), viewport=PHONE)
    assert "63 GPUs (ranks 1-63) memory" in lane_titles(page)
    expect(page.locator("#answer .gw-gpu")).to_have_count(2)
    expect(page.locator(".gw-outlier")).to_contain_text("outlier")
    expect(page.locator("#machine tbody tr:visible")).to_have_count(0)
    page.get_by_text("64 GPUs").click()
    expect(page.locator("#machine tbody tr:visible")).to_have_count(64)
    assert not scrolls_sideways(page)


@pytest.mark.parametrize("name", ["broken", "healthy", "crashed", "cpu_only", "empty"])
def test_page_fits_a_phone(visit: Visit, name: str) -> None:
    assert not scrolls_sideways(visit(without_timeline(name), viewport=PHONE))


def test_comparison_fits_a_phone(visit: Visit) -> None:
    comparison = sample_runs.comparison(after=sample_runs.hostile())
    assert not scrolls_sideways(visit(render_comparison_html(comparison), viewport=PHONE))


def test_module_tree_folds_and_is_searched(visit: Visit) -> None:
    page = visit(without_timeline())
    page.get_by_label("Children of decoder").click()
    folded = ["DataParallel", "module", "encoder", "0", "1", "2", "decoder"]
    assert shown_modules(page) == folded

    page.fill("#module-search", "convtranspose decoder.1")
    assert shown_modules(page) == ["DataParallel", "module", "decoder", "1"]
    page.fill("#module-search", "no such module")
    expect(page.locator("#module-count")).to_have_text("0 of 10 rows match")
    page.fill("#module-search", "")
    assert shown_modules(page) == folded

    page.get_by_text("Collapse all").click()
    assert shown_modules(page) == ["DataParallel"]
    page.get_by_text("Expand all").click()
    assert len(shown_modules(page)) == 10


def test_links_lead_from_a_gpu_to_its_finding_and_on_to_its_modules(visit: Visit) -> None:
    page = visit(without_timeline())
    page.get_by_text("Collapse all").click()
    page.locator(".gw-idle").get_by_text("See the fix").click()
    expect(page.locator("#finding-wrapper-bypassed h3")).to_be_in_viewport()
    page.get_by_text("Show in the module map").click()
    expect(page.locator(".module-map .match:visible th > b")).to_have_text(["encoder", "1"])
    expect(page.locator(".module-map .match").last).to_be_in_viewport()


def test_flame_follows_the_chosen_gpu_and_zooms(visit: Visit) -> None:
    page = visit(without_timeline())
    frames = page.locator(".frames button:visible")
    expect(frames.filter(has_text="work_of_")).to_contain_text("cuda:1")
    page.select_option("#flame-gpu", index=0)
    expect(frames.filter(has_text="work_of_")).to_contain_text("cuda:0")
    expect(page.get_by_text("while GPU 0 waited")).to_be_visible()

    frames.filter(has_text="train.py:91").click()
    expect(frames).to_have_text(["all", "train_epoch (train.py:91)", "step (adam.py:214)"])
    frames.first.click()
    expect(frames).to_have_count(6)


def test_diff_is_copied_exactly(visit: Visit) -> None:
    page = visit(without_timeline("hostile"), permissions=["clipboard-read", "clipboard-write"])
    page.get_by_text("Copy diff").first.click()
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == sample_runs.hostile().findings[0].diff


def test_users_text_stays_text_in_the_charts(visit: Visit) -> None:
    page = visit(render_html(sample_runs.hostile()), viewport=PHONE)
    text = one_line(sample_runs.HOSTILE)
    assert f"{text} memory" in lane_titles(page)
    expect(page.locator("#idle .frames button").first).to_have_text(text)
    expect(page.locator("img, a[href='x'], svg a")).to_have_count(0)
    assert not scrolls_sideways(page)
