"""What is recorded and shared holds no secret."""

import stat

import msgspec
import nbclient
import nbformat
import pytest

import gpuwatch
from gpuwatch.recording import facts, writer

LEAKY = '''
import subprocess
CONFIG = """
db:
  password: plumjam4
"""
OVERRIDES, API_KEYS = ["db.password=plumjam5"], ["plumjam6"]
net = nn.DataParallel(mlp()).cuda()
for _ in range(20):
    db = "host=db user=me password=plumjam7"
    net.module(torch.ones(8, 8).cuda()).sum().backward()
    user, password = "me", "plumjam8"
token = "plumjam9"
{}
'''


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "crash",
    [
        "subprocess.run(['false', '--with', token], check=True)",
        "raise OSError(f'cannot use {token}, {sys.argv[-1]} or {os.environ[\"HF_TOKEN\"]}')",
    ],
    ids=["subprocess", "under-no-name"],
)
def test_no_secret_reaches_the_recording_or_any_report(lab, crash):
    arguments = [
        "--opts",
        "DB.PASSWORD",
        "plumjam1",
        "--header",
        "Authorization: Basic plumjam2",
        "--api_keys",
        "plumjam3",
    ]
    script = lab.write(LEAKY.format(crash))
    lab.gpuwatch("run", "--virtual-gpus", 2, "--out", "out", script, *arguments, env={"HF_TOKEN": "plumjam0"})
    for name in ("markdown", "trace"):
        (lab.folder / "out" / name).write_text(lab.gpuwatch("report", "out", "--format", name).stdout)
    assert (lab.findings()["outcome"], lab.findings()["findings"][0]["id"]) == ("crashed", "wrapper-bypassed")
    assert b"plumjam" not in everything_in(lab.folder / "out")


def test_a_notebooks_magics(lab):
    cells = [
        "import gpuwatch, torch, time\ngpuwatch.start('out')",
        "%%time\nWANDB_API_KEY = 'plumjam1'\nprint('training')\ntime.sleep(0.3)",
        "%env HF_TOKEN=plumjam2\n!true --password plumjam3\ntime.sleep(0.3)",
        "gpuwatch.stop()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=60, resources={"metadata": {"path": lab.folder}}).execute()
    recorded = everything_in(lab.folder / "out")
    assert (b"run_cell_magic" in recorded, b"plumjam" in recorded) == (True, False)


def test_a_recording_of_format_1_is_masked_as_it_is_read(tmp_path):
    process = facts.ProcessInfo(
        run_id="r", role="script", host="h", pid=1, started=0, command=["python", "a.py", "plumjam1"]
    )
    recorded = [
        process,
        facts.Source(path="a.py", text='user, password = "me", "plumjam2"\nconnect()\n'),
        facts.Frame(file="a.py", line=2, function="<module>", user=True, code="connect()"),
        facts.Raised(time=1, kind="OSError", message="password=plumjam3", stack=0),
    ]
    batch = [1.0, recorded, {"nodes": (-1).to_bytes(4, "little", signed=True) + bytes(4)}]
    (tmp_path / "a.gpuwatch").write_bytes(b"gpuwatch recording 1\n" + writer.frame(msgspec.msgpack.encode(batch)))
    diagnosis = gpuwatch.Run(tmp_path, live=False).diagnosis
    assert (diagnosis.crash.location.excerpt[0], "plumjam" in str(diagnosis)) == (
        (1, 'user, password = "***", "***"'),
        False,
    )


def test_only_the_lines_that_a_finding_can_need_are_stored_and_only_for_the_owner(lab):
    source = f"""
    PROMPT = "far above"
    def never_called():
        return unpublished_idea(far_inside)
    {chr(10) * 5}
    net = nn.DataParallel(mlp()).cuda()
    for _ in range(20):
        net.module(torch.ones(8, 8).cuda())  # the line
    {chr(10) * 5}
    # far below
    """
    run = lab.run(source)
    recorded = everything_in(run.path)
    assert (b"# the line" in recorded, b"far" in recorded, b"never_called" in recorded) == (True, False, False)
    assert run.only("wrapper-bypassed").diff
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (run.path / "recording", *run.path.rglob("*.gpuwatch"))}
    assert modes == {0o700, 0o600}


def test_a_file_that_cannot_be_masked_costs_only_its_own_text(lab):
    source = "net = nn.DataParallel(mlp()).cuda()\nfor _ in range(20):\n    net.module(torch.ones(8, 8).cuda())"
    sabotage = "import gpuwatch.capture.core.source_text as text; text.mask_literals = None"
    finding = lab.run(source, before=sabotage).only("wrapper-bypassed")
    assert (finding.location.excerpt, finding.location.file) == ((), "train.py")
