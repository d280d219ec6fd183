"""Each fix that is shown as a diff is applied, and the script is run again."""

import pytest

from gpuwatch.demos import DEMOS
from support.cases import CASES, read_cases

WITH_DIFFS = [
    "wrapper_thrown_away",
    "filter_bank_not_a_buffer",
    "text_split_on_wrong_axis",
    "device_ids_leave_gpus_out",
    "layers_in_plain_list",
    "ddp_all_ranks_on_gpu0",
    "ddp_calls_inner_module",
    "ddp_stray_context",
]


@pytest.mark.parametrize("name", WITH_DIFFS)
def test_the_diff_removes_the_finding(lab, name):
    case, source = read_cases()[name], (CASES / f"{name}.py").read_text()
    script, options = lab.write(source, prelude=""), {"gpus": case["gpus"], "ranks": case.get("ranks", 0)}
    finding = lab.run(script, **options).only(case["finding"])
    assert script.read_text() == source
    assert lab.run(lab.apply(finding.diff), **options).is_healthy()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: ("# coding: latin-1\n# modèle\n" + text).encode("latin-1"),
        lambda text: text.replace("model = nn", "é = 'é'; model = nn").encode(),
        lambda text: text.replace("optimizer = torch", "TOKEN = 'abc123'\noptimizer = torch").encode(),
    ],
    ids=["crlf", "bom", "tabs", "latin-1", "accents", "secret-nearby"],
)
def test_files_as_people_save_them(lab, save):
    script = lab.write("", "dossier d'été/mon modèle.py")
    script.write_bytes(save(DEMOS["split-mismatch"].source()))
    (finding,) = lab.run(script, gpus=4).diagnosis.findings
    assert any(
        "guess = model(text, label)" in text for n, text in finding.location.excerpt if n == finding.location.line
    )
    assert "abc123" not in finding.diff
    lab.command(
        "git", "apply", "--unidiff-zero", "-", input=finding.diff.encode(), text=False, cwd=script.parent, check=True
    )
    assert lab.run(script, gpus=4).is_healthy()


@pytest.mark.parametrize("name", DEMOS)
def test_each_demo_broken_and_fixed(lab, name):
    demo = DEMOS[name]
    lab.run(lab.write(demo.source(), prelude=""), gpus=demo.gpus).only(name)
    assert lab.run(lab.write(demo.source(fixed=True), prelude=""), gpus=demo.gpus).is_healthy()


def test_no_diff_that_would_not_parse(lab):
    source = DEMOS["split-mismatch"].source().replace("(TextCnn().cuda())", "((TextCnn().cuda()))")
    assert lab.run(lab.write(source, prelude=""), gpus=4).only("split-mismatch", says=["dim=1"]).diff is None
