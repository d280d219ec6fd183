"""`gpuwatch` as a user types it. Scripts that need no torch leave it out, which keeps these tests quick."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

import gpuwatch
from support.cases import CASES
from support.lab import GPUWATCH

BYPASSED = CASES / "vae_calls_inner_module.py"


def plain(lab, source, name="train.py"):
    return lab.write(source, name, prelude="import os, signal, sys, time\n")


def test_a_script_keeps_its_argv_path_traceback_and_exit_code(lab):
    source = """
    print(sys.argv, sys.path, __name__, "torch" in sys.modules, "sitecustomize" in sys.modules, input())
    import torch
    print(torch.cuda.is_initialized(), [name for name in ("pandas", "plotly", "rich") if name in sys.modules])
    def fail():
        raise ValueError("<b>bad</b> \\x1b[2Jvalue")
    fail()
    """
    script = plain(lab, source, "my scripts/entraîner.py")
    arguments = [script, "--out", "x y", "--", "-m", "--help"]
    bare = lab.command(sys.executable, *arguments, input="typed\n")
    watched = lab.gpuwatch("run", "--out", "out", *arguments, input="typed\n")
    assert (watched.returncode, watched.stdout) == (1, bare.stdout)
    assert watched.stderr.startswith(bare.stderr)
    assert "\x1b" not in watched.stderr.removeprefix(bare.stderr)
    assert lab.findings()["crash"]["location"] == {"file": "my scripts/entraîner.py", "line": 7, "function": "fail"}
    assert "<b>bad" not in (lab.folder / "out/report.html").read_text()


def test_modules_commands_and_the_users_sitecustomize(lab):
    plain(lab, "print('mine')", "site/sitecustomize.py")
    plain(
        lab,
        (
            "import sitecustomize; print(sys.argv[1:], os.path.basename(os.path.dirname(sitecustomize.__file__))); "
            "sys.exit(3)"
        ),
        "pack/__main__.py",
    )
    environment = {"PYTHONPATH": str(lab.folder / "site")}
    for words in (["-m", "pack", "-x"], ["--", "sh", "-c", f"{sys.executable} -m pack -x"]):
        done = lab.gpuwatch("run", *words, env=environment)
        assert (done.returncode, done.stdout) == (3, "mine\nmine\n['-x'] site\n")
        assert "no process imported torch" in done.stderr
    assert sorted(path.name.partition("-")[0] for path in (lab.folder / "reports").iterdir()) == ["pack", "sh"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["run"], "nothing to run"),
        (["run", "missing.py"], "no such script: missing.py"),
        (["run", "-m", "missing"], "no such module"),
        (["run", "--", "missing", "train.py"], "no such script or command"),
        (["run", "--lr", "3", "train.py"], "--lr"),
        (["run", "--virtual-gpus", "0", "train.py"], "--virtual-gpus"),
        (["run", "--stop-after", "soon", "train.py"], "such as 60s"),
        (["run", "--fail-on", "info", "train.py"], "--fail-on"),
        (["run", "--ignore", "wrapper-bypased", "train.py"], "did you mean wrapper-bypassed"),
        (["run", "--out", "train.py", "train.py"], "is a file"),
        (["run", "--out", "train.py/below", "train.py"], "cannot write"),
        (["run", "--out", "taken", "train.py"], "already holds another run"),
        (["report", "missing"], "no such run"),
        (["report", "taken"], "holds no recording"),
        (["compare", "taken"], "Missing argument"),
        (["demo", "missing"], "no demo"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(lab, words, says):
    plain(lab, "print('trained')")
    plain(lab, "", "taken/report.html")
    before = {path: path.is_file() and path.read_bytes() for path in lab.folder.rglob("*")}
    done = lab.gpuwatch(*words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert says in done.stderr
    assert {path: path.is_file() and path.read_bytes() for path in lab.folder.rglob("*")} == before


def test_two_runs_never_mix(lab):
    script = plain(lab, "print('trained')")
    assert lab.gpuwatch("run", "--out", "out", script).returncode == 0
    for flags in ([], ["--run-id", "other"]):
        again = lab.gpuwatch("run", "--out", "out", *flags, script)
        assert (again.returncode, again.stdout) == (2, "")


def test_a_dry_run_in_ci_then_every_format_and_a_comparison(lab):
    done = lab.gpuwatch("run", "--virtual-gpus", 2, "--fail-on", "critical", "--out", "out", BYPASSED)
    assert (done.returncode, done.stdout) == (10, "")
    assert "virtual" in done.stderr
    first = lab.findings()
    assert (first["schema"], first["virtual"], first["devices"][1]["busy_share"]) == (1, True, None)

    # With torch out of reach, as on a laptop that only reads reports.
    plain(lab, "raise ImportError('no torch here')", "block/torch.py")
    no_torch = {"PYTHONPATH": str(lab.folder / "block")}
    (lab.folder / "out/findings.json").unlink()
    assert lab.gpuwatch("report", "out", env=no_torch).returncode == 0
    assert lab.findings() == first
    assert json.loads(lab.gpuwatch("report", "out", "--format", "json").stdout) == first
    assert "model.module.encode(images)`" in lab.gpuwatch("report", "out", "--format", "markdown").stdout
    assert json.loads(lab.gpuwatch("report", "out", "--format", "trace").stdout)["traceEvents"]
    ignoring = lab.gpuwatch("report", "out", "--fail-on", "warning", "--ignore", "wrapper-bypassed")
    assert (ignoring.returncode, lab.findings()["findings"]) == (0, [])

    fixed = lab.run(BYPASSED, "--fixed").path
    compared = lab.gpuwatch("compare", "out", fixed)
    assert "`wrapper-bypassed` is fixed" in compared.stdout
    assert "says nothing about speed" in compared.stdout
    assert "wrapper-bypassed" in (fixed / "compare.html").read_text()


def test_fail_on_does_not_pass_a_run_that_it_could_not_see(lab):
    done = lab.gpuwatch("run", "--fail-on", "warning", plain(lab, "pass"))
    assert done.returncode == 2
    assert "cannot judge" in done.stderr


def test_doctor(lab):
    done = lab.gpuwatch("doctor")
    assert done.returncode == 0
    assert done.stdout.startswith("torch can use")
    assert "CUDA_VISIBLE_DEVICES" in done.stdout
    assert not list(lab.folder.iterdir())


def test_the_demo(lab):
    done = lab.gpuwatch("demo", "--out", "out")
    assert done.returncode == 0
    assert "GPU 1 got no work" in done.stderr
    assert "split-mismatch" in done.stdout
    location = lab.findings()["findings"][0]["location"]
    assert "module.encode" in (lab.folder / "out" / location["file"]).read_text().splitlines()[location["line"] - 1]


LISTENS = """
received = []
signal.signal(int(sys.argv[1]), lambda *_: received.append("got it"))
print("ready", flush=True)
while not received:
    time.sleep(0.01)
time.sleep(0.5)  # for a second copy
print(*received)
"""


def heed_signals():
    """The tests themselves may run under nohup or in a shell's background, which ignore these."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def start(lab, *words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*GPUWATCH, "run", "--out", "out", *map(str, words)]
    launcher = subprocess.Popen(command, cwd=lab.folder, start_new_session=True, preexec_fn=heed_signals, **pipes)
    assert launcher.stdout.readline() == "ready\n"
    time.sleep(0.2)
    return launcher, psutil.Process(launcher.pid).children(recursive=True)


def survivors(family):
    _, alive = psutil.wait_procs(family, timeout=2)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to-gpuwatch", "to-everyone"])
def test_a_signal_reaches_the_script_once(lab, name, send):
    number = signal.Signals[name]
    launcher, family = start(lab, plain(lab, LISTENS), int(number))
    send(launcher.pid, number)
    assert (launcher.communicate(timeout=30)[0], launcher.returncode) == ("got it\n", 0)
    assert not survivors(family)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_fatal_signal_leaves_no_orphan(lab, number):
    launcher, family = start(lab, plain(lab, "print('ready', flush=True); time.sleep(60)"))
    launcher.send_signal(number)
    launcher.communicate(timeout=30)
    assert (launcher.returncode, survivors(family)) == (-number, [])
    assert number == signal.SIGKILL or lab.findings()["outcome"] == "stopped"


def test_stop_after_ends_a_shell_scripts_children_too(lab):
    script = plain(lab, "print('ready', flush=True); time.sleep(60)")
    launcher, family = start(lab, "--stop-after", "1.5s", "--", "sh", "-c", f"{sys.executable} {script}; true")
    launcher.communicate(timeout=30)
    assert (launcher.returncode, survivors(family), lab.findings()["outcome"]) == (0, [], "stopped")


def test_a_terminal_still_works(lab):
    script = plain(lab, "answer = 42\nbreakpoint()\nprint(sys.stdout.isatty(), os.tcgetpgrp(0) == os.getpgrp())")
    master, terminal = pty.openpty()
    opener = (
        f"import os, sys; os.close(os.open({os.ttyname(terminal)!r}, os.O_RDWR)); os.execv(sys.argv[1], sys.argv[1:])"
    )
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    os.write(master, b"p answer + 1\nc\n")
    done = lab.command(
        sys.executable,
        "-c",
        opener,
        *GPUWATCH,
        "run",
        script,
        capture_output=False,
        start_new_session=True,
        env={"NO_COLOR": "1"},
        **streams,
    )
    screen = os.read(master, 65536).decode()
    assert (done.returncode, "43" in screen, "True True" in screen) == (0, True, True)


@pytest.mark.parametrize(
    ("death", "code"),
    [("os.kill(os.getpid(), 9)", -9), ("import ctypes; ctypes.string_at(0)", -11), ("os._exit(5)", 5)],
    ids=["killed", "segfault", "exit"],
)
@pytest.mark.realtime
def test_a_sudden_death_loses_at_most_two_seconds(lab, death, code):
    source = f"""
    import gpuwatch
    for number in range(50):
        gpuwatch.step()
        time.sleep(0.05)
    {death}
    """
    done = lab.gpuwatch("run", "--out", "out", lab.write(source))
    assert (done.returncode, lab.findings()["exit_code"]) == (code, code)
    assert gpuwatch.load(lab.folder / "out").tables["steps"]["step"].max() >= 50 - 2 / 0.05
    assert any("recording ends there" in line for line in lab.findings()["not_measured"])


def test_spawned_workers_are_not_recorded_and_a_watch_inside_joins(lab):
    source = """
    import gpuwatch
    if __name__ == "__main__":
        with gpuwatch.watch() as run:
            net = mlp()
            for rows in DataLoader(torch.rand(4, 8), num_workers=1, multiprocessing_context="spawn"):
                net(rows)
        print(run.tables["module_calls"]["calls"].sum())
    """
    done = lab.gpuwatch("run", "--out", "out", lab.write(source))
    assert (done.returncode, done.stdout, done.stderr.count("the report is")) == (0, "16\n", 1)
    assert len(list(lab.folder.rglob("script-*.gpuwatch"))) == 1


def test_watch_neither_imports_torch_nor_needs_it_first(lab):
    source = """
    import gpuwatch
    assert not {"torch", "numpy", "msgspec"} & set(sys.modules)
    with gpuwatch.watch("out") as run:
        assert "torch" not in sys.modules
        import torch
        torch.nn.Linear(2, 2)(torch.ones(2))
    print(run.diagnosis.module_map.rows[0].kind, "pandas" in sys.modules)
    """
    assert lab.command(sys.executable, plain(lab, source)).stdout == "Linear False\n"
