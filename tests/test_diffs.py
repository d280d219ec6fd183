"""Each fix that is shown as a diff is applied, and the script is run again."""

import sys

import pytest

from gpuwatch.demos import DEMOS
from support.lab import CASES, read_cases
from support.machine import Machine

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


def test_spawned_workers_need_the_main_guard_too(lab):
    source = '''
    SECONDS = 0.05
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 30
        def __getitem__(self, index):
            time.sleep(SECONDS)
            return torch.rand(8)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = mlp().to(device)
    optimizer = sgd(net)
    torch.multiprocessing.set_start_method("spawn", force=True)
    for rows in DataLoader(Rows()):
        learn(optimizer, net(rows.to(device)))
    print("""trained
    once""")
    '''
    finding = lab.run(source, gpus=1, machine=Machine(cores=2)).only("input-starved", says=["__main__"])
    script = lab.apply(finding.diff)
    assert "    for rows in DataLoader(Rows(), num_workers=1):" in script.read_text()
    assert "\n    net = mlp()" in script.read_text()
    done = lab.command(sys.executable, script)
    assert (done.returncode, done.stdout) == (0, "trained\nonce\n")


def test_pinning(lab):
    source = """
    from support.machine import Batch, kernel
    net = mlp().cuda(); optimizer = sgd(net)
    for rows in DataLoader(torch.rand(80, 8), collate_fn=Batch):
        rows.cuda()
        kernel(0.025)
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    """
    finding = lab.run(source, gpus=1, machine=Machine()).only("slow-copy", "rows.cuda()", ["pin_memory=True"])
    assert lab.run(lab.apply(finding.diff), gpus=1, machine=Machine()).is_healthy()


@pytest.mark.parametrize("name", DEMOS)
def test_each_demo_broken_and_fixed(lab, name):
    demo = DEMOS[name]
    lab.run(lab.write(demo.source(), prelude=""), gpus=demo.gpus).only(name)
    assert lab.run(lab.write(demo.source(fixed=True), prelude=""), gpus=demo.gpus).is_healthy()


def test_no_diff_that_would_not_parse(lab):
    source = DEMOS["split-mismatch"].source().replace("(TextCnn().cuda())", "((TextCnn().cuda()))")
    assert lab.run(lab.write(source, prelude=""), gpus=4).only("split-mismatch", says=["dim=1"]).diff is None
