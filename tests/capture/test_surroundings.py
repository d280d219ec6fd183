"""Dead pipes, closed descriptors, forks, full disks and taken folders cost neither the training nor the recording."""

import os
import sys

import pytest

import gpuwatch
from gpuwatch.recording import facts, writer
from gpuwatch.recording.reader import read_run
from support.lab import GPUWATCH

TRAIN = """
net = mlp(); optimizer = sgd(net)
def train(seconds):
    end = time.time() + seconds
    while time.time() < end:
        learn(optimizer, net(torch.rand(8, 8))), time.sleep(0.005)
"""
DEAD_PIPE = """
import gpuwatch
reader, writer = os.pipe()
os.close(reader), os.dup2(writer, 2)
sys.stderr = sys.__stderr__ = open(2, "w", closefd=False)
{}
try:
    with gpuwatch.watch("out"):
        train(0.2)
        raise KeyboardInterrupt
except KeyboardInterrupt:
    print("saved")
sys.stderr = sys.__stderr__
sys.stderr.flush()  # as Python does at exit, where an error changes the exit code
"""


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
        "class Tee: write, flush = sys.stderr.write, sys.stderr.flush\nsys.stderr = Tee()",
        "class Broken: write = flush = isatty = lambda *_: 1 / 0\nsys.stderr = Broken()",
        "sys.stderr = None",
    ],
    ids=["plain", "sigpipe-ends-the-process", "tee", "broken-object", "none"],
)
def test_the_handler_saves_when_nobody_reads_stderr(lab, setup):
    run = lab.run(TRAIN + DEAD_PIPE.format(setup), gpus=0, watched=False)
    assert (run.codes, run.stdout, lab.findings()["outcome"]) == ([0], "saved\n", "stopped")


def test_gpuwatch_run_keeps_the_exit_code_with_a_dead_pipe(lab):
    reader, dead = os.pipe()
    os.close(reader)
    done = lab.gpuwatch("run", "--out", "out", lab.write("pass", prelude=""), capture_output=False, stderr=dead)
    assert (done.returncode, lab.findings()["outcome"]) == (0, "finished")


def test_a_closed_stderr_is_not_the_recording(lab):
    script = lab.write(TRAIN + "import ctypes\ntrain(1.2); ctypes.CDLL(None).perror(b'a warning'); train(1.2)")
    done = lab.command("sh", "-c", '"$@" 2>&-', "sh", *GPUWATCH, "run", "--out", "out", script)
    assert (done.returncode, done.stdout, lab.findings()["notes"]) == (0, "", [])
    assert lab.findings()["pace"]["seconds"] > 2


def test_a_script_that_closes_every_descriptor_keeps_its_own_files(lab):
    source = """
recording = sys.modules["gpuwatch.capture.session"].current.recorder._writer._descriptor
os.dup2(os.open("checkpoint", os.O_WRONLY | os.O_CREAT), recording)
train(2.2)
"""
    run = lab.run(TRAIN + source, gpus=0)
    assert ((lab.folder / "checkpoint").read_bytes(), run.diagnosis.pace.seconds > 2) == (b"", True)


@pytest.mark.realtime
def test_a_disk_that_is_full_for_a_while_loses_nothing(lab):
    source = """
import resource
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
train(1.2)
size = os.path.getsize(sys.modules["gpuwatch.capture.session"].current.recorder._writer.path)
resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, limits[1]))  # in the middle of a batch
train(2.2)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
raise RuntimeError("the real crash")
"""
    run = lab.run(TRAIN + source, gpus=0)
    times = gpuwatch.load(run.path).tables["probes"]["time"]
    assert (run.diagnosis.crash.message, run.stderr.count("keeps trying")) == ("the real crash", 1)
    assert (times.diff().max() < 0.9, times.max() > 3.3, run.diagnosis.notes) == (True, True, [])


def test_a_disk_that_stays_full_costs_samples_and_no_memory(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    recording = writer.Writer(tmp_path, facts.ProcessInfo(run_id="r", role="script", host="h", pid=1, started=0))
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        for second in range(200):
            new = [facts.CudaContext(time=second, device=0, stack=-1)] * (second == 190)
            recording.write(second, new, {"probes": [(second, 0, -1, -1, 1, 1, 0)] * 10_000})
    assert recording.unwritten_bytes < 17 << 20
    recording.write(200, [facts.Ended(time=200)], {})
    (recorded,) = read_run(tmp_path)
    assert (
        len(recorded.facts.all(facts.CudaContext)),
        len(recorded.facts.all(facts.Ended)),
        recorded.facts.all(facts.Missing),
    ) == (1, 1, [])


def test_no_background_thread_imports_anything(lab):
    source = """
import gpuwatch, threading
late = []
sys.addaudithook(lambda event, args: event == "import" and threading.get_ident() != main and late.append(args[0]))
main = threading.get_ident()
with gpuwatch.watch():
    sys.modules["gpuwatch.recording.writer"].SUMMARY_SECONDS = 1
    for _ in DataLoader(range(4), num_workers=1):
        train(0.3)
    time.sleep(4.2)
print(late, len(list(__import__("pathlib").Path().rglob("*.summary"))))
"""
    assert lab.command(sys.executable, lab.write(TRAIN + source)).stdout == "[] 1\n"


@pytest.mark.realtime
def test_a_fork_waits_until_no_background_thread_holds_a_lock(lab):
    source = """
    import threading
    recorder, lock = sys.modules["gpuwatch.capture.session"].current.recorder, threading.Lock()
    def as_an_import_does():
        with lock:
            time.sleep(0.4)
    recorder.before_flush("test", as_an_import_does)
    while not lock.locked():
        time.sleep(0.01)
    print(list(DataLoader([0], num_workers=1, collate_fn=lambda _: lock.locked())))
    """
    assert lab.run(source, gpus=0).stdout == "[False]\n"


FOLDS = """
import gpuwatch
@gpuwatch.watch({})
def fold():
    train(0.05)
fold(), fold()
print("trained")
"""


def test_a_decorated_functions_second_call_gets_a_folder_of_its_own(lab):
    run = lab.run(TRAIN + FOLDS.format('"~/out"'), gpus=0, watched=False, env={"HOME": str(lab.folder)})
    assert (run.stdout, f"recorded in {lab.folder}/out-2" in run.stderr) == ("trained\n", True)
    assert [lab.findings(name)["outcome"] for name in ("out", "out-2")] == ["finished"] * 2


def test_the_ranks_of_a_job_that_is_run_again_agree_on_the_next_folder(lab):
    source = "import gpuwatch\ntorch.distributed.init_process_group('gloo')\nwith gpuwatch.watch('out'):\n"
    for _ in range(2):
        run = lab.run(source + "    torch.distributed.barrier(); time.sleep(0.3)", gpus=0, ranks=2, watched=False)
    assert (run.codes, [row["title"] for row in lab.findings("out-2")["ranks"]]) == ([0, 0], ["ranks 0-1"])


@pytest.mark.parametrize(("out", "cache"), [("", "cache"), ('"/proc/out"', "cache"), ("", "/proc")])
def test_a_folder_that_cannot_be_written(lab, out, cache):
    variables = {"XDG_CACHE_HOME": str(lab.folder / cache), "TMPDIR": str(lab.folder)}
    source = "os.chdir('/proc'); __import__('tempfile').tempdir = None" + TRAIN + FOLDS.format(out)
    run = lab.run(source, gpus=0, watched=False, env=variables)
    reports = list(lab.folder.glob("cache/gpuwatch/*/report.html" if cache == "cache" else "gpuwatch-*/*/report.html"))
    assert (run.stdout, len(reports)) == ("trained\n", 2)
    assert all(f"this run is recorded in {report.parent}." in run.stderr for report in reports)


def test_a_tilde_in_out_is_the_home_folder(lab):
    (lab.folder / "home").mkdir()
    lab.gpuwatch("run", "--out=~/out", "--", "true", env={"HOME": str(lab.folder / "home")})
    assert (lab.findings("home/out")["exit_code"], (lab.folder / "~").exists()) == (0, False)
