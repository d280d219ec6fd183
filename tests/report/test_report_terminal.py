import io
import re
from collections.abc import Callable
from typing import Any

import pytest
import sample_runs
from msgspec.structs import replace

from gpuwatch.report.terminal import print_comparison, print_machine, print_verdict

STYLE = re.compile(r"\x1b\[[\d;]*m")
COLOUR = re.compile(r"\x1b\[(\d+;)*3\dm")


class Terminal(io.StringIO):
    def isatty(self) -> bool:
        return True


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "70")


def printed(subject: Any, printer: Callable[..., None] = print_verdict, stream: type = io.StringIO) -> str:
    file = stream()
    printer(subject, file)
    return file.getvalue()


def test_verdict_gives_the_answer_then_the_line_the_fix_and_the_gain() -> None:
    text = printed(sample_runs.broken())
    expected = [
        "GPU 1 sat idle",
        "GPU 1  idle 100%",
        "CRITICAL  wrapper-bypassed",
        "train.py:88  mean, log_var = model.module.encode(images)",
        "- All 1,240 submodule calls",
        "Fix: Do this work",
        "WARNING  input-starved",
        "+loader = DataLoader(dataset, batch_size=64, num_workers=8)",
        "Estimate: once fixed, steps should run about 1.4x as fast.",
    ]
    positions = [text.index(part) for part in expected]
    assert positions == sorted(positions)


def test_a_sentence_that_repeats_a_title_is_said_once() -> None:
    run = sample_runs.broken()
    assert printed(run).count(sample_runs.STARVED.title) == 1
    run.groups[0].typical.sentence_is_title = False
    assert printed(run).count(sample_runs.STARVED.title) == 2


def test_a_title_that_the_headline_holds_is_said_once() -> None:
    for run in (sample_runs.broken(), sample_runs.cpu_only()):
        finding = run.findings[0]
        text = printed(replace(run, headline=f"GPU 1 got no work. {finding.title}", headline_quotes="finding"))
        assert text.count(finding.title) == 1
        assert finding.fix in text


def test_dry_run_claims_no_gpu_time() -> None:
    run = sample_runs.many_ranks()
    assert "Costs 35% of these GPUs' time." in printed(run)
    assert "Costs 35% of the training time." in printed(replace(run, virtual=True))


def test_healthy_verdict_is_a_few_lines() -> None:
    assert len(printed(sample_runs.healthy()).splitlines()) <= 5


def test_info_finding_takes_one_line_except_in_doctor() -> None:
    run = sample_runs.cpu_only()
    assert "info  This machine has no NVIDIA driver (cuda-unavailable)" in printed(run)
    assert sample_runs.NO_DRIVER.fix not in printed(run)
    assert sample_runs.NO_DRIVER.fix in printed(run, print_machine)


def test_long_crash_message_keeps_its_first_and_last_line() -> None:
    text = printed(sample_runs.crashed())
    assert "RuntimeError at train.py:88\n  Caught RuntimeError in replica 1 on device 1.\n  ...\n  Expected one" in text


def test_dry_run_shows_host_time() -> None:
    run = sample_runs.dry()
    assert "backward 42%, forward 31%" in printed(run)


def test_ranks_show_only_if_they_waited_or_did_not_finish() -> None:
    run = sample_runs.many_ranks()
    assert re.search(r"ranks 1-63 +finished +620 +35% +backward at train.py:88", printed(run))
    calm = [replace(row, waiting_share=0.01) for row in run.ranks]
    assert "Last seen" not in printed(replace(run, ranks=calm))
    assert "Last seen" in printed(replace(run, ranks=[replace(row, state="stopped") for row in calm]))


def test_pipe_gets_whole_sentences_and_no_styles() -> None:
    run = sample_runs.broken()
    text = printed(run)
    assert run.devices[1].sentence in text
    assert "\x1b" not in text
    assert " \n" not in text


def test_terminal_gets_colour_and_sentences_that_wrap_under_themselves() -> None:
    text = printed(sample_runs.broken(), stream=Terminal)
    assert COLOUR.search(text)
    lines = STYLE.sub("", text).splitlines()
    assert max(map(len, lines)) <= 70
    row = next(index for index, line in enumerate(lines) if line.startswith("GPU 1  idle"))
    assert lines[row + 1].index("model.module") == lines[row].index("DataParallel")


def test_no_color_keeps_the_backticks(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("NO_COLOR", "1")
    text = printed(sample_runs.broken(), stream=Terminal)
    assert not COLOUR.search(text)
    assert "`forward()`" in text


@pytest.mark.parametrize("printer", [print_verdict, print_machine, print_comparison])
@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_users_text_cannot_drive_the_terminal(printer: Callable[..., None], stream: type) -> None:
    run = sample_runs.hostile()
    subject = sample_runs.comparison(run, run, headline=run.headline) if printer is print_comparison else run
    text = STYLE.sub("", printed(subject, printer, stream))
    assert text.replace("\n", "").isprintable()
    assert "[bold red]" in text


def test_ascii_stream_gets_escapes() -> None:
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    print_verdict(sample_runs.hostile(), file)
    file.seek(0)
    assert "caf\\xe9" in file.read()


@pytest.mark.parametrize("name", sorted(set(sample_runs.RUNS) - {"hostile"}))
def test_own_text_is_ascii_and_never_says_none(name: str) -> None:
    run = sample_runs.RUNS[name]()
    text = printed(run) + printed(run, print_machine) + printed(sample_runs.comparison(run, run), print_comparison)
    assert text.isascii()
    assert "None" not in text


def test_machine_maps_cuda_indices_to_those_of_nvidia_smi() -> None:
    text = printed(sample_runs.healthy(), print_machine)
    assert re.search(r"Driver +580.65", text)
    assert re.search(r"cuda:1 +1 +NVIDIA A100-SXM4-40GB +11.0 GiB of 40.0 GiB +busy 95%", text)
    assert re.search(r"none +2 .* hidden", text)
    assert "no GPM" in text


def test_comparison_sets_the_prediction_beside_the_result() -> None:
    text = printed(sample_runs.comparison(), print_comparison)
    assert re.search(r"GPU 1 busy +0% +95%", text)
    assert re.search(r"achieved +2.7x, 95% interval 2.52x to 2.90x\n.*predicted +2.4x", text)
    assert re.search(r"Fixed .*wrapper-bypassed", text)


def test_comparison_of_unlike_runs_says_why() -> None:
    unlike = sample_runs.comparison(sample_runs.dry(), speedup=None, speedup_range=None, not_comparable=["Other GPUs."])
    text = printed(unlike, print_comparison)
    assert re.search(r"GPU 0 busy +not measured +96%", text)
    assert "Not comparable: Other GPUs." in text
    assert "Dry run before: the GPUs were virtual." in text
