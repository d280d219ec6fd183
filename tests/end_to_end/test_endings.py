"""A run that hangs, is killed or crashes is never called healthy, and one that is only slow is never called hung."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuwatch
from support.lab import GPUWATCH, Lab, torchrun

TRAIN = """
import signal
net = mlp().to("cuda" if torch.cuda.is_available() else "cpu"); optimizer = sgd(net)
def train(steps=20):
    for _ in range(steps):
        learn(optimizer, net(torch.rand(8, 8, device=net[0].weight.device)))
        time.sleep(0.06)
"""
STALLS = {
    "lock": "import threading\nthreading.Event().wait()  # here",
    "worker": "for _ in DataLoader([0], num_workers=1, collate_fn=lambda _: time.sleep(20)): pass  # here",
    "timeout": "import queue\nqueue.Queue().get(timeout=12)  # here",
    "pool": "import multiprocessing\nmultiprocessing.Pool(1).apply(exec, ['import time\\n'"
    "'end = time.time() + 14\\nwhile time.time() < end: pass'])",
    "copying": "while True: open('copy', 'wb').write(bytes(1 << 20)), time.sleep(0.2)",
    "typo-later": "time.sleep(12)\nundefined",
    "long-tail": "time.sleep(11)  # here",
}


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    """All at once, since each takes long and does nearly nothing."""
    labs = {name: Lab(tmp_path_factory.mktemp(name)) for name in STALLS}
    with ThreadPoolExecutor(len(STALLS)) as pool:
        runs = {
            name: pool.submit(labs[name].run, TRAIN + "train()\n" + STALLS[name], gpus=1, timeout=17) for name in labs
        }
    return {name: run.result() for name, run in runs.items()}


@pytest.mark.realtime
def test_what_stalls_and_what_only_takes_long(stalled):
    for name in ("lock", "worker", "timeout"):
        finding = stalled[name].diagnosis.findings[0]
        assert (finding.id, "# here" in stalled[name].line(finding.location)) == ("hang", True)
        assert (finding.explains_crash, "num_workers=0" in finding.fix) == (name == "timeout", name == "worker")
    for name in ("pool", "copying", "typo-later", "long-tail"):
        assert "hang" not in stalled[name].faults
        assert "No fault found" not in stalled[name].diagnosis.headline
    assert "with no step, mostly at train.py:" in stalled["long-tail"].diagnosis.headline


def killed(lab, *command):
    lab.gpuwatch("run", "--out", "out", *command)
    diagnosis = gpuwatch.load(lab.folder / "out").diagnosis
    assert (diagnosis.outcome, diagnosis.findings[0].id) == ("crashed", "killed"), diagnosis.headline
    assert diagnosis.headline == diagnosis.findings[0].title
    return diagnosis.findings[0]


DIES = TRAIN + "train()\ntime.sleep(2.2); os.kill(os.getpid(), signal.{})"


@pytest.mark.parametrize(("name", "advice"), [("SIGKILL", "who sent it"), ("SIGSEGV", "PYTHONFAULTHANDLER")])
def test_a_signal_gives_its_name_the_last_line_and_the_hosts_memory(lab, name, advice):
    script = lab.write(DIES.format(name))
    finding = killed(lab, script)
    assert (finding.title, advice in finding.fix) == (f"The script was ended by {name}.", True)
    assert finding.location.line == len(script.read_text().splitlines())
    assert "of the host's memory was in use, against a limit of" in finding.evidence[1]


def test_a_signal_under_a_shell_script(lab):
    finding = killed(lab, "--", "sh", "-c", f"{sys.executable} {lab.write(DIES.format('SIGKILL'))}; exit $?")
    assert finding.title == "The script was ended by SIGKILL."


RANK_DIES = """
import signal
def main(rank):
    torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    net = nn.parallel.DistributedDataParallel(mlp()); optimizer = sgd(net)
    for step in range(100):
        learn(optimizer, net(torch.rand(8, 8))), time.sleep(0.05)
        if rank == 1 and step == 30:
            os.kill(os.getpid(), signal.SIGKILL)
if "RANK" in os.environ:
    main(int(os.environ["RANK"]))
else:
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize("by_torchrun", [True, False], ids=["torchrun", "spawn"])
def test_the_rank_that_was_killed_and_not_the_one_that_lost_its_peer(lab, by_torchrun):
    launcher = ["--", *torchrun(2)] * by_torchrun
    assert killed(lab, *launcher, lab.write(RANK_DIES)).title == "Rank 1 was ended by SIGKILL."


def test_a_loaders_worker(lab):
    source = "for _ in DataLoader([0], num_workers=1, collate_fn=lambda _: os.kill(os.getpid(), 9)): pass"
    assert killed(lab, lab.write(source)).title == "A DataLoader worker of the script was ended by SIGKILL."


@pytest.mark.realtime
def test_a_signal_that_gpuwatch_passed_on_long_before_does_not_hide_a_kill(lab):
    source = "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: None)\nos.kill(os.getppid(), signal.SIGUSR1)"
    assert killed(lab, lab.write(source + DIES.format("SIGKILL"))).title == "The script was ended by SIGKILL."


def test_a_watch_that_was_killed_is_not_called_healthy(lab):
    run = lab.run("import gpuwatch\ngpuwatch.start('out')" + DIES.format("SIGKILL"), gpus=0, watched=False)
    diagnosis = gpuwatch.Run(lab.folder / "out", live=False).diagnosis
    assert (run.codes, "cannot say if this run is healthy" in diagnosis.headline) == ([-9], True)
    assert all(words in diagnosis.headline for words in ("breaks off after", "train.py:", "host's memory"))


HYDRA = """
import traceback
def main():
    nn.Linear(4, 4)(torch.ones(2, 5))
def as_hydra_does():
    try:
        main()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
"""


@pytest.mark.parametrize("watches", [False, True], ids=["run", "watch"])
def test_a_crash_that_becomes_sys_exit_keeps_its_exception(lab, watches):
    script = lab.write(HYDRA + "import gpuwatch\nwith gpuwatch.watch('out'): " * watches + "as_hydra_does()")
    done = lab.command(sys.executable, script) if watches else lab.gpuwatch("run", "--out", "out", script)
    crash = lab.findings()["crash"]
    assert (done.returncode, crash["kind"], crash["location"]["function"]) == (1, "RuntimeError", "main")
    assert lab.gpuwatch("report", "out", "--fail-on", "critical").returncode == 10


def test_a_plain_exit_code_and_one_that_is_caught(lab):
    source = "try:\n    sys.exit(4)\nexcept SystemExit:\n    pass\nif FIXED: sys.exit()\nsys.exit(3)"
    script = lab.write(source)
    assert lab.gpuwatch("run", "--out", "out", script).returncode == 3
    assert f"exited with code 3 at train.py:{len(script.read_text().splitlines())}" in lab.findings()["headline"]
    assert lab.gpuwatch("run", "--out", "fixed", script, "--fixed").returncode == 0
    assert (lab.findings("fixed")["outcome"], lab.findings("fixed")["crash"]) == ("finished", None)


@pytest.mark.realtime
def test_stop_after_leaves_a_job_that_saves_its_time(lab):
    source = """
def save(*_):
    end = time.time() + 7
    while time.time() < end:
        torch.save(net.state_dict(), "last.pt"), time.sleep(0.05)
    sys.exit(print("saved"))
signal.signal(signal.SIGTERM, save)
train(1000)
"""
    done = lab.gpuwatch("run", "--out", "out", "--stop-after", "8s", lab.write(TRAIN + source))
    assert (done.returncode, done.stdout, lab.findings()["outcome"]) == (0, "saved\n", "stopped")


def test_ctrl_c_is_no_kill(lab):
    command = [*GPUWATCH, "run", "--out", "out", lab.write(TRAIN + "train(5); print(flush=True); train(1000)")]
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True, "preexec_fn": heed}
    with subprocess.Popen(command, cwd=lab.folder, **options) as job:
        job.stdout.readline()
        time.sleep(0.2)
        os.killpg(job.pid, signal.SIGINT)
    report = lab.findings()
    assert (report["outcome"], report["crash"], report["unjudged"]) == ("stopped", None, [])


def test_a_crash_of_native_code_after_the_scripts_last_line(lab):
    source = "import ctypes\nlibc = ctypes.CDLL(None)\nlibc.on_exit(libc.abort, None)\nmlp()(torch.rand(8))"
    assert killed(lab, lab.write(source)).title.startswith("The script had finished, and SIGABRT")
