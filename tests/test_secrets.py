"""What is recorded and shared holds no secret, and masking breaks no code."""

import ast
import os
import stat
import sysconfig
from pathlib import Path

import msgspec
import nbclient
import nbformat
import pytest

import gpuwatch
from gpuwatch.analysis.recorded.source_file import SourceFile
from gpuwatch.capture.core.source_text import SourceText
from gpuwatch.masking.code import mask_code
from gpuwatch.masking.command import mask_command
from gpuwatch.masking.text import mask_text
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


@pytest.mark.parametrize(
    ("words", "masked"),
    [
        ("--password=x --apiKey 1234 --auth-token -z --lr 3", "--password=*** --apiKey *** --auth-token *** --lr 3"),
        ("--name anything model=resnet db.pin_code=x -pHunter2", "--name *** model=*** db.pin_code=*** ***"),
        ("DB.PASSWORD 1234 db.password=1234 --key key.py", "*** *** db.password=*** --key ***"),
        ("--url https://h/x?sig=abc abc== abcd=", "--url *** *** ***"),
        ("--num_key_value_heads 8 --max-tokens 5 --lr=3e-4 --gpus 0,1 --amp true --device cuda:1 seed=7", None),
        ("--use-auth-token --epochs 3", None),
    ],
)
def test_masking_a_command(words, masked):
    start = ["python", "-m", "torch.distributed.run", "--nproc-per-node", "2", "train.py"]
    assert mask_command([*start, *words.split()]) == [*start, *(masked or words).split()]


def test_masking_a_command_inside_a_shell_command():
    assert mask_command(["sh", "-c", "HF_TOKEN=abc python train.py"]) == ["sh", "-c", "HF_TOKEN=***"]
    assert mask_command(["sh", "-c", "login abc; python train.py"]) == ["sh", "-c", "***"]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("cannot reach postgres://me:abc@db/x", "cannot reach postgres://***@db/x"),
        ("could not connect: host=db password=abc user=me", "could not connect: host=db password ***"),
        ("'abc' is not a valid token.", "'***' is not a valid token."),
        ("bad config\npassword:\n  abc\nend", "bad config\npassword:\n***\nend"),
        ("headers {'Authorization': 'Basic abc'}", "headers {'Authorization ***"),
        ("Expected all tensors to be on the same device, but found cuda:0 and cuda:1!", None),
        ("Expected query, key, and value to have the same device", None),
        ("the token is abc", "the token ***"),
        ("The size of token_ids (3) must match key_padding_mask (4) in the forward pass", None),
    ],
)
def test_masking_a_message(text, masked):
    assert mask_text(text) == (masked or text)


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ('wandb.login(key="abc123")', 'wandb.login(key="***")'),
        ("os.environ['HF_TOKEN'] = 'abc'  # mine", "os.environ['***'] = '***'  # ***"),
        ('add_argument("--token", default=b"abc", help="")', 'add_argument("***", default=b"***", help="")'),
        ('API_TOKEN = (\n    "abc"\n)\nname = "kept"', 'API_TOKEN = (\n    "***"\n)\nname = "kept"'),
        ('é = secret = """a\nb""" + "é"', 'é = secret = """***\n***""" + "***"'),
        ("# my API password:\n# abc\nX = 'abc'\nY = 'kept'", "# ***\n# ***\nX = '***'\nY = 'kept'"),
        ('connect("user=me\\npassword=abc")', 'connect("***")'),
        ('URL = "https://me:abc@host/x"', 'URL = "***"'),
        ("key = f\"{name}_{cfg.get('key')}\"  # 指标名称", 'key = f"***"  # ***'),
        ("loss = -token_logps * mask  # for each one", None),
        ("load(name, token=token); pad_token = tokenizer.pad_token", None),
        ('model(x, key_padding_mask=mask, mode="train")', None),
    ],
)
def test_masking_source(line, masked):
    assert mask_code(line + "\n") == (masked or line) + "\n"


class WithoutStrings(ast.NodeTransformer):
    def visit_JoinedStr(self, node):
        return ast.Constant("")

    def visit_Constant(self, node):
        return ast.Constant(type(node.value)()) if isinstance(node.value, (str, bytes)) else node


def transformers_files():
    """Every 40th by default, since all of them take minutes."""
    files = sorted(Path(sysconfig.get_path("purelib"), "transformers").rglob("*.py"))
    return files[:: 1 if os.environ.get("ALL_FILES") else 40]


def test_masked_files_parse_to_the_same_tree_and_any_outline_parses():
    changed = 0
    for path in transformers_files():
        if not (saved := path.read_bytes()):
            continue
        text = SourceText(str(path), saved)
        outline, masked = text.outline("", None), "\n".join(text.masked)
        for line in range(1, len(text.lines), 37):
            text.show_around(line)
        before, after = (ast.dump(WithoutStrings().visit(ast.parse(each))) for each in (saved, masked))
        assert ast.parse(SourceFile(outline, text.new_lines()).text), path
        assert (before == after, len(text.masked)) == (True, len(text.lines)), path
        changed += text.masked != text.lines
    assert changed > 10


def test_a_file_that_cannot_be_masked_costs_only_its_own_text(lab):
    source = "net = nn.DataParallel(mlp()).cuda()\nfor _ in range(20):\n    net.module(torch.ones(8, 8).cuda())"
    sabotage = "import gpuwatch.capture.core.source_text as text; text.mask_literals = None"
    finding = lab.run(source, before=sabotage).only("wrapper-bypassed")
    assert (finding.location.excerpt, finding.location.file) == ((), "train.py")
