"""Each fix that is shown as a diff is applied, and the script is run again."""

import re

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


BYPASS = """import torch
model = torch.nn.DataParallel(torch.nn.Linear(4, 4)).cuda()
for _ in range(20):
    x = torch.ones(8, 4).cuda()  # before
    y = model.module(x)
    y.sum().backward()  # after
    print(end="")
"""
SAVED = {
    "mixed-endings": BYPASS.replace("# before\n", "# before\r\n").encode(),
    "latin-1": ("# coding: latin-1\n" + BYPASS.replace("before", "données")).encode("latin-1"),
    "latin-1-below": ("# coding: latin-1\n" + BYPASS.replace("after", "données")).encode("latin-1"),
    "secret-below": BYPASS.replace("after", "password: abc").encode(),
    "last-line": BYPASS.partition("\n    y.sum")[0].encode("utf-8-sig"),
    "form-feed": BYPASS.replace("before", "\u2028\f").encode(),
}


def apply_as_it_says(lab, diff, folder):
    notes = "".join(line for line in diff.splitlines(True) if line.startswith("#"))
    folder = folder / (re.search(r"Apply this in (.*)", notes) or [0, "."])[1]
    options = re.findall(r"--unidiff-zero", notes)
    lab.command("git", "apply", *options, "-", input=diff.encode(), text=False, cwd=folder, check=True)


@pytest.mark.parametrize("name", SAVED)
def test_a_diff_changes_the_one_line_and_no_other_byte(lab, name):
    script = lab.write("")
    script.write_bytes(SAVED[name])
    diff = lab.run(script).only("wrapper-bypassed").diff
    assert diff.startswith("#") == name.endswith("below")
    apply_as_it_says(lab, diff, lab.folder)
    assert script.read_bytes() == SAVED[name].replace(b"model.module(", b"model(")


@pytest.mark.parametrize(("folder", "path"), [(".", "link.py"), (".", "linked/train.py"), ("exp", "../src/train.py")])
def test_a_diff_applies_through_links_and_from_another_folder(lab, folder, path):
    script = lab.write(BYPASS, "src/train.py", prelude="")
    (lab.folder / "exp").mkdir()
    (lab.folder / "link.py").symlink_to("src/train.py")
    (lab.folder / "linked").symlink_to("src")
    lab.command("git", "init", "-q")
    lab.gpuwatch("run", "--virtual-gpus", 2, "--out", lab.folder / "out", path, cwd=lab.folder / folder)
    apply_as_it_says(lab, lab.findings()["findings"][0]["diff"], lab.folder / folder)
    assert "y = model(x)" in script.read_text()


EDITS_ITSELF = "import pathlib\nme = pathlib.Path(__file__)\nme.write_text({})\n"


def test_a_script_that_is_edited_after_its_launch_is_quoted_as_it_ran(lab):
    script = lab.write(EDITS_ITSELF.format("'# notes\\n' * 3 + me.read_text()") + BYPASS, prelude="")
    lab.gpuwatch("run", "--virtual-gpus", 2, "--out", "out", script)
    assert re.search(r"train.py:8 calls `(y = )?model.module\(x\)`", lab.findings()["headline"])


@pytest.mark.parametrize(
    "edit", ["'# notes\\n' + me.read_text()", "me.read_text().replace('model' + '.module', 'other')"]
)
def test_a_file_that_was_edited_before_it_could_be_read_is_not_quoted(lab, edit):
    run = lab.run(lab.write(EDITS_ITSELF.format(edit) + BYPASS, prelude=""))
    finding = run.only("wrapper-bypassed")
    assert (finding.location.line, finding.location.excerpt, finding.diff) == (8, (), None)
    assert any("train.py was edited after the launch" in note for note in run.diagnosis.notes)
    assert "``" not in finding.title + "".join(finding.evidence)
