"""The recording opens up to any tear, refuses damage, and gives nothing away."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuwatch
from gpuwatch.capture import cgroups
from gpuwatch.capture.marks import thin
from gpuwatch.capture.redaction import redact, redact_command
from gpuwatch.ranges import from_ranges, to_ranges
from gpuwatch.recording import reader
from gpuwatch.recording.facts import Source
from gpuwatch.recording.writer import frame
from support.lab import Lab
from support.replay import replay

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
SCRIPT = """
from gpuwatch.capture import session
net = nn.DataParallel(mlp()).cuda(); optimizer = sgd(net)
for rows in DataLoader(torch.rand(96, 8), 8):
    learn(optimizer, net.module(rows.cuda()))
    time.sleep(0.1)
    session.current.recorder.flush()
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = Lab(tmp_path_factory.mktemp("whole")).run(SCRIPT)
    return next(run.path.rglob("*.gpuwatch")).read_bytes()


@pytest.fixture(scope="module")
def open_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("altered")

    def load(data):
        (folder / "script.gpuwatch").write_bytes(data)
        return gpuwatch.load(folder)

    return load


def batch_ends(data):
    ends = [data.index(b"\n") + 1]
    while ends[-1] < len(data):
        ends.append(ends[-1] + 12 + int.from_bytes(data[ends[-1] : ends[-1] + 4], "little"))
    return ends[1:]


@SEEDED
@given(where=st.floats(0, 1), zeros=st.sampled_from([0, 4096]))
def test_a_recording_torn_anywhere_opens_up_to_the_tear(whole, open_bytes, where, zeros):
    ends = batch_ends(whole)
    tear = ends[0] + int(where * (len(whole) - ends[0]))
    torn = open_bytes(whole[:tear] + bytes(zeros)).diagnosis
    # Zeros that happen to be the missing bytes complete a batch.
    intact = max(end for end in ends if whole[:end] == (whole[:tear] + bytes(zeros))[:end])
    expected = open_bytes(whole[:intact]).diagnosis
    assert (torn.devices, torn.findings, torn.seconds) == (expected.devices, expected.findings, expected.seconds)
    assert not [note for note in torn.notes if "bug" in note]


def test_a_tear_before_the_first_batch_leaves_no_recording(whole, open_bytes):
    for tear in range(0, batch_ends(whole)[0], 7):
        with pytest.raises(gpuwatch.GpuwatchError, match="holds no recording"):
            open_bytes(whole[:tear])


@SEEDED
@given(where=st.floats(0, 0.99), bit=st.integers(0, 7))
def test_any_flipped_bit_is_refused(whole, open_bytes, where, bit):
    data = bytearray(whole)
    data[int(where * len(whole))] ^= 1 << bit
    with pytest.raises(gpuwatch.GpuwatchError, match=r"damaged|not a gpuwatch recording|upgrade"):
        open_bytes(data)


def test_a_newer_or_a_senseless_recording_is_refused(whole, open_bytes):
    with pytest.raises(gpuwatch.GpuwatchError, match=r"format 3 .* upgrade"):
        open_bytes(whole.replace(b"recording 2\n", b"recording 3\n"))
    with pytest.raises(gpuwatch.GpuwatchError, match="damaged"):
        open_bytes(whole + frame(b"\x93\x01\x91\x01\x80"))
    unknown_stack = b"\x93\x01\x90\x81\xa6probes\xc4\x15" + bytes(8) + (10**9).to_bytes(4, "little") + bytes(9)
    with pytest.raises(gpuwatch.GpuwatchError, match="damaged"):
        open_bytes(whole + frame(unknown_stack))


def test_an_oversized_run_is_refused_unread(tmp_path):
    with (tmp_path / "huge.gpuwatch").open("wb") as file:
        file.truncate(reader.MAX_RUN_BYTES + 1)
    with pytest.raises(gpuwatch.GpuwatchError, match="the limit is 4 GiB"):
        gpuwatch.load(tmp_path)


def test_a_report_shows_the_source_as_it_was_and_reads_no_file(lab):
    run = lab.run(SCRIPT)
    run.script.write_text("CHANGED\n" * 50)
    assert any("net.module(" in text for _, text in run.diagnosis.findings[0].location.excerpt)


def test_two_runs_in_one_folder_are_refused(tmp_path):
    for name in ("slow_dataset", "tiny_kernels"):
        replay(name, tmp_path / name)
    with pytest.raises(gpuwatch.GpuwatchError, match="2 different runs"):
        gpuwatch.load(tmp_path)


def test_no_secret_reaches_the_recording(lab):
    source = """
    API_KEY = "hunter2-in-source"
    mlp()(torch.tensor([1234.5678] * 8))
    raise OSError("cannot reach https://me:" + "in-" + "error@example.org/x")
    """
    arguments = ["--hf-token", "in-argv", "--db=postgres://me:in-url@db/x", "wandb.api_key=in-override"]
    run = lab.run(source, *arguments, gpus=0, env={"HF_TOKEN": "in-environment"})
    (log,) = reader.read_run(run.path)
    recorded = next(run.path.rglob("*.gpuwatch")).read_bytes()
    assert not [s for s in (b"hunter2", b"in-argv", b"in-url", b"in-override", b"in-env", b"in-error") if s in recorded]
    assert log.process.command[2:] == ["--hf-token", "***", "--db=postgres://***@db/x", "wandb.api_key=***"]
    assert 'API_KEY = "***"' in log.all(Source)[-1].text


@pytest.mark.parametrize(
    ("words", "masked"),
    [
        ("--password=x --apiKey y --auth-token -z --lr 3", "--password=*** --apiKey *** --auth-token *** --lr 3"),
        ("AWS_SECRET_ACCESS_KEY=x python", "AWS_SECRET_ACCESS_KEY=*** python"),
        ("--url https://h/x?sig=abc&part=2", "--url https://h/x?sig=***&part=2"),
        ("--name hf_" + "a" * 30, "--name ***"),
        ("--use-auth-token --epochs 3", None),
        ("--tokenizer bert --max-tokens 5 --pad-token x --label_key y --monkey z", None),
    ],
)
def test_masking_a_command(words, masked):
    assert redact_command(words.split()) == (masked or words).split()


def test_masking_a_command_inside_a_shell_command():
    command = ["sh", "-c", "HF_TOKEN=abc python train.py --hf-token 'x y' --password hunter2 --lr 3"]
    assert redact_command(command)[2] == "HF_TOKEN=*** python train.py --hf-token '***' --password *** --lr 3"


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ('wandb.login(key="abc123")', 'wandb.login(key="***")'),
        ("os.environ['HF_TOKEN'] = 'abc'", "os.environ['HF_TOKEN'] = '***'"),
        ('{"password": "abc"}', '{"password": "***"}'),
        ('os.environ.setdefault("WANDB_API_KEY", "abc123")', 'os.environ.setdefault("WANDB_API_KEY", "***")'),
        ('add_argument("--token", default="secret")', 'add_argument("--token", default="***")'),
        ('API_TOKEN = (\n    "abc"\n)', 'API_TOKEN = (\n    "***"\n)'),
        ('secret: str | None = """a\nb"""', 'secret: str | None = """***\n"""'),
        ("# export WANDB_API_KEY=abc", "# export WANDB_API_KEY=***"),
        ('os.environ["PGPASSWORD"] = "abc"', 'os.environ["PGPASSWORD"] = "***"'),
        ('token = os.getenv("HF_TOKEN") or "abc"', 'token = os.getenv("HF_TOKEN") or "***"'),
        ('login("abc")', 'login("***")'),
        ("load(name, token=token); sorted(x, key=len)", None),
        ('for name in ("key", "value"): pad_token = "<pad>"', None),
    ],
)
def test_masking_source(line, masked):
    assert redact(line, is_code=True) == (masked or line)


@SEEDED
@given(st.sets(st.integers(0, 40)))
def test_ranges_read_back(numbers):
    assert from_ranges(to_ranges(numbers)) == sorted(numbers)


@SEEDED
@given(st.integers(0, 998))
def test_thinning_keeps_both_ends_of_a_stall(stall):
    times = [index / 1000 + (index > stall) for index in range(1000)]
    kept = thin(times, 20)
    assert len(kept) <= 20
    assert {0, stall, stall + 1, 999} <= set(kept)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/task", {"job/cpu.max": "250000 100000", "job/task/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "3:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_cgroup_quota(lab, membership, files, cores):
    for name, text in files.items():
        lab.write(text, name, prelude="")
    assert cgroups.cpu_quota(lab.folder, lab.write(membership, "cgroup", prelude="")) == cores
