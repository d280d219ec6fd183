"""Causes that one stack and the text of its line cannot tell apart."""

import re

import pytest

pytestmark = pytest.mark.realtime

LOOP = "\nfor _ in range(70):\n    step()\n"
SPIN = """
def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end: pass  # spins
"""


def test_the_hot_line_is_where_the_time_goes_and_not_where_the_gil_is_released(timed):
    source = "def work():\n    for _ in range(40):\n        spin(0.001)\n        torch.rand(64)"
    timed(SPIN + source + LOOP + "    work()").only("host-work", "# spins", ["not why it is slow"])


@pytest.mark.parametrize(
    "line",
    ["big.nonzero()", "array.tolist()", "big.to(torch.float64)", "big[big > 0]", "torch.unique(big[:900_000])"],
)
def test_what_would_be_a_read_on_a_gpu_is_host_work_on_the_cpu(timed, line):
    source = "big = torch.rand(12_000_000); array = big[:2_000_000].numpy()"
    timed(f"{source}{LOOP}    {line}").only("host-work", line, ["on the CPU"])


@pytest.mark.parametrize("read", ["if value: pass", "float(value)", "value.item()", "f'{value:.2f}'", "value.cpu()"])
def test_reads_are_counted_however_they_are_written(timed, read):
    source = f"values = torch.rand(1000, device='cuda').unbind(){LOOP}    for value in values:\n        {read}"
    finding = timed(source).only("host-sync", read, ["GPU to the host"])
    assert finding.measurements["transfers_per_pass"] == pytest.approx(1000, rel=0.3)


def test_reads_that_cannot_be_counted(timed):
    source = f"x = torch.rand(1000, device='cuda'){LOOP}    for _ in range(500):\n        x[x > 0.5]\n        x * 2"
    timed(source).only("host-sync", "x[x > 0.5]")


def test_reads_in_hooks_on_autograds_thread(timed):
    source = """
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))).cuda(); optimizer = sgd(net)
    def check(gradient):
        gradient.isnan().any().item()
    for weight in net.parameters():
        weight.register_hook(check)
    for _ in range(100):
        step(0.002)
    """
    run = timed(source)
    finding = run.diagnosis.findings[0]
    assert (finding.id, "isnan" in run.line(finding.location)) == ("host-sync", True)
    assert finding.measurements["transfers_per_pass"] == pytest.approx(200, rel=0.3)


def test_a_copy_to_the_host_and_the_work_on_it_are_one_finding(timed):
    source = "weights = torch.rand(40_000_000, device='cuda'); mean = torch.zeros(40_000_000)"
    run = timed(source + LOOP.replace("70", "30") + "    mean.lerp_(weights.to(mean.device), 0.1)")
    (finding,) = run.diagnosis.findings
    assert "153 MiB from the GPU to the host" in " ".join(finding.evidence)
    assert "keep this data on the GPU" in finding.fix and "pin" not in finding.fix
    assert finding.share == pytest.approx(1 - run.diagnosis.devices[0].busy_share, abs=0.06)


def test_a_tensor_that_never_changes_is_copied_once(timed):
    run = timed("table = torch.zeros(50_000_000)" + LOOP + "    table.cuda()")
    run.only("slow-copy", "table.cuda()", ["host to the GPU", "once, before the loop"])


INSIDE_FORWARD = {
    "a hook": "net[0].register_forward_hook(lambda *_: spin(0.04))",
    "a layer": "class Log(nn.Module):\n    def forward(self, x):\n        spin(0.04)\n        return x * 2\n"
    "net.append(Log())",
    "a gradient hook": "net[0].weight.register_hook(lambda _: spin(0.04))",
}


@pytest.mark.parametrize("name", INSIDE_FORWARD)
def test_python_inside_the_model_is_not_launch_bound(timed, name):
    timed(SPIN + INSIDE_FORWARD[name] + LOOP).only("host-work", "# spins")


def test_a_library_inside_the_model_is_named(timed):
    hook = "lambda *_: difflib.get_close_matches('ba' * 45, ['ab' * 45] * 2000) and None"
    source = f"import difflib\nnet.register_forward_hook({hook})"
    timed(source + LOOP.replace("70", "80").replace("step()", "step(0.002)")).only(
        "host-work", "difflib.get", ["`difflib`"]
    )


def test_tiny_operations_outside_the_model_are_launch_bound_at_their_line(timed):
    source = f"state = torch.rand(8, device='cuda'){LOOP}    for _ in range(4000):\n        state = state * 0.5 + 1"
    timed(source).only("launch-bound", "state * 0.5", ["one by one"])


THREAD = """
import queue, threading
ready = queue.Queue(2)
def background():
    while True:
        {}
threading.Thread(target=background, daemon=True).start()
"""


def test_a_thread_that_holds_the_gil(timed):
    run = timed(SPIN + THREAD.format("spin(1)") + LOOP.replace("70", "30"))
    run.only("gil-contention", "# spins", ["`background`"])


@pytest.mark.parametrize("work", ["time.sleep(0.01)", "torch.rand(2_000_000).sum()"])
def test_a_thread_that_sleeps_or_computes_without_the_gil_is_healthy(timed, work):
    assert timed(THREAD.format(work) + LOOP).faults == []


def test_a_producer_thread_that_waits_for_its_disk(timed):
    run = timed(THREAD.format("time.sleep(0.05); ready.put(1)  # reads") + LOOP + "    ready.get()")
    run.only("input-starved", "ready.get()", ["# reads"])


def test_python_in_the_replicas_of_data_parallel(timed):
    source = """
    class Slow(nn.Linear):
        def forward(self, x):
            spin(0.08)
            return super().forward(x)
    net = nn.DataParallel(Slow(8, 8).cuda()); optimizer = sgd(net)
    for _ in range(30):
        learn(optimizer, net(torch.rand(8, 8, device="cuda")))
    """
    timed(SPIN + re.sub(r"(?m)^    ", "", source), gpus=2).only("host-work", "spin")


def test_a_collection_that_a_dataset_asks_for(timed):
    source = """
    import gc
    def collate(rows):
        gc.collect()
        return rows
    for _ in DataLoader(range(25), collate_fn=collate):
        step()
    """
    timed(source).only("gc-pause", "gc.collect()", ["Remove `gc.collect()`"])


def test_the_headline_weighs_evaluation_too(timed):
    source = """
    for _ in range(3):
        for _ in range(10):
            step()
        for _ in range(10):
            with torch.no_grad():
                net(torch.rand(8, 8, device="cuda"))
            time.sleep(0.1)  # scores
    """
    run = timed(source)
    finding = run.only("host-work", "# scores", ["was in evaluation"])
    assert (finding.share, finding.in_evaluation) == (pytest.approx(0.8, abs=0.1), True)
    assert run.diagnosis.devices[0].loop_busy_share == pytest.approx(0.18, abs=0.1)


def test_start_up_and_the_wind_down_have_their_lines(timed):
    run = timed("time.sleep(2)  # loads" + LOOP + "time.sleep(1.5)  # uploads")
    lines = {each.phase: each.lines[0].label for each in run.diagnosis.outside_loop}
    assert ("# loads" in lines["start-up"], "# uploads" in lines["wind-down"], run.faults) == (True, True, [])


def test_an_installed_project_has_lines_once_it_is_named(lab, timed):
    """Its environment lies in a folder that has a library's name."""
    package = lab.write(
        "import time\ndef report():\n    time.sleep(0.04)\n", "torch/optim/site-packages/mine/log.py", ""
    )
    source = f"sys.path.append({str(package.parents[1])!r}); from mine.log import report{LOOP}    report()"
    timed(source).only("host-work", "report()", ["`mine`"])
    (finding,) = timed(source, env={"GPUWATCH_PACKAGES": "mine"}).diagnosis.findings
    assert (finding.id, finding.location.file.endswith("mine/log.py"), finding.location.line) == ("host-work", True, 3)
