"""Jobs of several processes, started as people start them."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import gpuwatch
from gpuwatch.recording.folder import claim, recording_folder, take_over
from support.cases import CASES
from support.lab import GPUWATCH, free_port, torchrun

TRAIN = """
import torch.distributed as dist
def train(steps=5, pause=lambda step: None):
    dist.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(mlp()); optimizer = sgd(net)
    for step in range(steps):
        learn(optimizer, net(torch.rand(8, 8)))
        pause(step)
    time.sleep(0.1)  # gloo can deadlock, with or without gpuwatch, if it is freed right after a collective
    dist.destroy_process_group()
"""
QUIET = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def ranks_of(report):
    return [(row["title"], row["state"]) for row in report["ranks"]]


def test_torchrun_is_dry_run_whole_and_its_launcher_is_no_rank(lab):
    done = lab.gpuwatch(
        "run", "--virtual-gpus", 2, "--out", "out", "--", *torchrun(2), CASES / "ddp_all_ranks_on_gpu0.py"
    )
    report = lab.findings()
    assert (done.returncode, done.stderr.count("the report is")) == (0, 1)
    assert [finding["id"] for finding in report["findings"]] == ["ranks-share-gpu"]
    assert ranks_of(report) == [("ranks 0-1", "finished")]
    assert len(list(lab.folder.rglob("script-*"))) == 2


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing_ranks_and_the_one_that_crashed(lab, method):
    source = f"""
def main(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}")
    train(pause=lambda step: 1 / (step != 3 or rank == 0))
if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="{method}")
"""
    assert lab.gpuwatch("run", "--out", "out", lab.write(TRAIN + source)).returncode == 1
    crash = lab.findings()["crash"]
    assert (crash["kind"], crash["rank"], crash["location"]["function"]) == (
        "ZeroDivisionError",
        1,
        "main.<locals>.<lambda>" if sys.version_info >= (3, 11) else "<lambda>",
    )


def test_a_watch_in_each_rank_gives_one_report_and_adds_no_collective(lab):
    source = """
import contextlib, gpuwatch
with gpuwatch.watch() if "--watch" in sys.argv else contextlib.nullcontext():
    train(pause=lambda step: step == 4 and print(dist.group.WORLD._get_sequence_number_for_group()))
"""
    port = {"MASTER_PORT": str(free_port())}
    bare, *watched = (
        lab.run(TRAIN + source, *flags, gpus=0, ranks=2, watched=False, env=port)
        for flags in ([], ["--watch"], ["--watch"])
    )
    for run in watched:
        assert (run.codes, run.stdout.split(), run.stderr.count("the report is")) == ([0, 0], bare.stdout.split(), 1)
    # The second job had the first one's address, and still has a folder of its own.
    folders = list((lab.folder / "reports").glob("train-*"))
    assert [ranks_of(lab.findings(folder)) for folder in folders] == [[("ranks 0-1", "finished")]] * 2


def test_a_gpu_is_taken_over_from_a_rank_that_was_killed(tmp_path):
    recording_folder(tmp_path).mkdir()
    assert claim(tmp_path, "gpu") and not take_over(tmp_path, "gpu", 5)
    os.utime(recording_folder(tmp_path) / "gpu", (0, 0))
    assert [take_over(tmp_path, "gpu", 5) for _ in range(2)] == [True, False]


@pytest.mark.realtime
def test_two_nodes_share_a_folder_and_survive_copying_and_loss(lab):
    script = lab.write(TRAIN + "train(30, lambda step: time.sleep(0.08 * (dist.get_rank() == 1)))")
    node = [*GPUWATCH, "run", "--run-id", "job7", "--", *torchrun(1), "--nnodes=2"]
    nodes = [subprocess.Popen([*node, f"--node-rank={n}", script], cwd=lab.folder, **QUIET) for n in range(2)]
    assert sum(each.communicate(timeout=120)[1].count("the report is") for each in nodes) == 1
    report = lab.findings("reports/train-job7")
    assert report["findings"][0]["id"] == "straggler"
    assert "for rank 1" in report["findings"][0]["title"]

    files = sorted((lab.folder / "reports").rglob("script-*"))
    for number, file in enumerate(files):
        (lab.folder / f"copies/node{number}").mkdir(parents=True)
        shutil.copy(file, lab.folder / f"copies/node{number}")
    assert gpuwatch.load(lab.folder / "copies").findings[0].title == report["findings"][0]["title"]
    alone = gpuwatch.load(lab.folder / "copies/node0").diagnosis
    assert "missing" in [row.state for row in alone.ranks]
    assert "straggler" not in [finding.id for finding in alone.findings]


def test_the_tasks_of_one_srun_share_a_run(lab):
    script = lab.write("import time; time.sleep(1)", prelude="")
    slurm = ["env", "SLURM_JOB_ID=41", "SLURM_STEP_ID=0", "SLURM_NTASKS=2"]
    tasks = [
        subprocess.Popen([*slurm, f"SLURM_PROCID={n}", *GPUWATCH, "run", script], cwd=lab.folder, **QUIET)
        for n in range(2)
    ]
    assert sum(each.communicate(timeout=60)[1].count("the report is") for each in tasks) == 1
    assert len(list(lab.folder.glob("reports/train-slurm-41-0/recording/launcher-*"))) == 2
    # A shell under `srun --pty` starts one run after another in the same step.
    for _ in range(2):
        lab.command(*slurm, "SLURM_NTASKS=1", *GPUWATCH, "run", "--", "true")
    assert len(list(lab.folder.glob("reports/true-*"))) == 2


def test_a_restarted_rank_counts_once(lab):
    source = """
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    mlp()(torch.rand(8))
    raise OSError("the node failed")
train()
"""
    done = lab.gpuwatch("run", "--out", "out", "--", *torchrun(2), "--max-restarts=1", lab.write(TRAIN + source))
    report = lab.findings()
    assert (done.returncode, report["outcome"], ranks_of(report)) == (0, "finished", [("ranks 0-1", "finished")])
    assert any("restarted" in note for note in report["notes"])


@pytest.mark.realtime
def test_a_hang_shows_where_each_rank_stands_while_running_and_after_sigterm(lab):
    source = """
def pause(step):
    if step == 5 and dist.get_rank() == 0:
        print("stuck", flush=True)
        time.sleep(600)
train(10, pause)
"""
    script = lab.write(TRAIN + source)
    job = subprocess.Popen([*GPUWATCH, "run", "--out", "out", "--", *torchrun(2), script], cwd=lab.folder, **QUIET)
    assert job.stdout.readline() == "stuck\n"
    family = psutil.Process(job.pid).children(recursive=True)
    assert "hang" not in lab.gpuwatch("report", "out").stderr
    time.sleep(9)
    lab.gpuwatch("report", "out")
    running = lab.findings()
    job.send_signal(signal.SIGTERM)
    job.communicate(timeout=60)
    lines = script.read_text().splitlines()
    for report, outcome in ((running, "running"), (lab.findings(), "stopped")):
        assert (report["outcome"], report["findings"][0]["id"]) == (outcome, "hang")
        assert not report["findings"][0]["corrupts_training"]
        assert "sleep(600)" in lines[report["findings"][0]["location"]["line"] - 1]
        assert [row["activity"] for row in report["ranks"]] == ["other Python", "backward"]
    assert not psutil.wait_procs(family, timeout=2)[1]


@pytest.mark.realtime
def test_a_long_evaluation_on_one_rank_is_no_hang(lab):
    source = """
def pause(step):
    if step == 5 and dist.get_rank() == 0:
        judge = mlp()
        with torch.no_grad():
            while True:
                judge(torch.rand(8)), time.sleep(0.2)
train(10, pause)
"""
    run = lab.run(TRAIN + source, gpus=0, ranks=2, timeout=10)
    assert (run.diagnosis.outcome, run.faults) == ("stopped", [])
