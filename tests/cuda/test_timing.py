"""Real scripts with real loaders, saves, copies, collections and sleeps, beside kernels of a known length."""

import sys
import textwrap

import pytest

from gpuwatch.analysis.compare import compare
from support.machine import Machine, NvmlDevice

pytestmark = pytest.mark.realtime


def test_no_workers_and_the_diff_that_adds_them(lab, timed):
    run = timed("for batch in DataLoader(Slow(45, 0.05)):\n    step()", machine=Machine(cores=8))
    finding = run.only("input-starved", "for batch in", ["no workers", "the hot line", "8 cores"])
    assert finding.share == pytest.approx(0.6, abs=0.15)
    script = lab.apply(finding.diff)
    script.write_text(script.read_text().replace("Slow(45", "Slow(100"))
    assert lab.run(script, gpus=1, machine=Machine(cores=8)).is_healthy()


OWN_ITERATOR = """
from tqdm import tqdm
def batches():
    for index in range(35):
        time.sleep(0.05)  # reads a file
        yield index
list(DataLoader(Slow(2, 0)))
stream = batches()
"""


@pytest.mark.parametrize(
    "loop", ["for batch in tqdm(stream):", "for _ in range(35):\n    batch = next(stream)"], ids=["for", "next"]
)
def test_a_generator_starves_the_loop_as_a_loader_does(timed, loop):
    finding = timed(f"{OWN_ITERATOR}{loop}\n    step()").only("input-starved", "stream)", ["reads a file"])
    assert ("num_workers=" not in finding.fix, finding.diff) == (True, None)


def test_a_generator_that_feeds_no_model_is_host_work(timed):
    source = OWN_ITERATOR + "for _ in range(35):\n    step()\n    for row in stream:\n        break"
    timed(source).only("host-work", "reads a file")


def test_workers_that_wait(timed):
    source = "for batch in DataLoader(Slow(70, 0.06), num_workers=1):\n    step()"
    timed(source, machine=Machine(cores=8)).only("input-starved", "for batch in", ["on storage", "num_workers="])


@pytest.mark.parametrize(("share", "says"), [(1.0, "all busy"), (0.3, "do not get the cores")])
def test_workers_that_compute_with_a_whole_core_or_a_part(timed, share, says):
    source = f"""
    import psutil
    cpu_times = lambda worker: ({share} * (time.time() - started), 0)  # whatever else runs on this machine
    psutil.Process.cpu_times = functools.wraps(psutil.Process.cpu_times)(cpu_times)
    started = time.time()
    for batch in DataLoader(Slow(70, 0.06, spin=True), num_workers=1, prefetch_factor=8):
        step()
    """
    finding = timed(source, machine=Machine(cores=8)).only("input-starved", "for batch in", [says])
    assert ("num_workers=" in finding.fix) == (share == 1)


def test_more_workers_than_the_quota_has_cores(timed):
    source = "for batch in DataLoader(Slow(70, 0.12, spin=True), num_workers=2):\n    step()"
    timed(source, machine=Machine(cores=8, quota=0.5)).only("cpu-limited", "for batch in", ["cgroup quota"])


def test_a_slow_first_batch_and_hidden_waits_are_healthy(timed):
    source = """
    loader = DataLoader(Slow(60, 0.01), num_workers=1, worker_init_fn=lambda _: time.sleep(1))
    for batch in loader:
        step(0.04)
        time.sleep(0.015)
    torch.save(net.state_dict(), "last.pt")
    time.sleep(0.5)
    """
    run = timed(source)
    assert run.is_healthy()
    gpu = run.diagnosis.devices[0]
    assert gpu.busy_share + gpu.idle_by_cause.get("gc-pause", 0) > 0.9  # a full collection may fall in the loop
    assert min(gpu.ledger["start-up"], 2 * gpu.ledger["wind-down"]) > 0.15


def test_respawned_workers_and_the_diff_that_keeps_them(lab, timed):
    source = """
    loader = DataLoader(Slow(12, 0), num_workers=1, worker_init_fn=lambda _: time.sleep(0.3))
    for epoch in range(5):
        for batch in loader:
            step(0.04)
    """
    finding = timed(source).only("worker-respawn", "for batch in", ["4 times"])
    assert lab.run(lab.apply(finding.diff), gpus=1).is_healthy()


def test_host_work_in_another_thread_than_the_main_one(timed):
    source = """
    import threading
    def log():
        time.sleep(0.05)
    def train():
        for _ in range(35):
            step()
            log()
    thread = threading.Thread(target=train); thread.start(); thread.join()
    """
    timed(source).only("host-work", "time.sleep(0.05)", ["`log()`"])


def test_a_long_call_that_holds_the_gil_is_blamed_and_not_the_next_line(timed):
    source = """
    big = 7 ** 150_000
    for _ in range(30):
        drain() if _ else None
        product = big * big * big * big
        step()
    """
    timed(source).only("host-work", "product =")


def test_a_long_call_that_is_a_modules_forward_is_no_launch(timed):
    source = """
    import ctypes
    class Stalls(nn.Module):
        forward = functools.partial(ctypes.PyDLL(None).usleep, 50_000)  # with the GIL held
    stalls = Stalls()
    for _ in range(60):
        step(0.01)
        stalls()
    """
    timed(source).only("host-work", "stalls()")


@pytest.mark.parametrize(
    ("chore", "says"), [("torch.load('rows.pt')", "on the host"), ("torch.cuda.empty_cache()", "out of the loop")]
)
def test_torchs_housekeeping_is_not_launching(timed, chore, says):
    source = f"""
    torch._C._cuda_emptyCache = functools.partial(time.sleep, 0.05)  # the simulated driver frees memory at no cost
    torch.save([torch.rand(4) for _ in range(500)], "rows.pt")
    end = time.time() + 2.5
    while time.time() < end:
        step(0.01)
        {chore}
    """
    timed(source).only("host-work", chore, [says])


@pytest.mark.parametrize(
    "work", ["torch.cdist(rows, rows)", "distance(rows[None], rows[:40, None])"], ids=["line", "module"]
)
def test_tensor_operations_on_the_cpu_are_not_launching(timed, work):
    source = f"""
    rows, distance = torch.rand(900, 900), nn.PairwiseDistance()
    end = time.time() + 2.5
    while time.time() < end:
        step(0.005)
        score = {work}
    """
    timed(source).only("host-work", "score =")


def test_a_slow_warm_up_is_no_pattern(timed):
    assert timed("for number in range(200):\n    step()\n    time.sleep(0.15 * (number < 6))").is_healthy()


def test_a_slow_sampler_is_not_blamed_on_the_workers(timed):
    source = """
    class Picky(torch.utils.data.Sampler):
        def __iter__(self):
            return (time.sleep(0.05) or index for index in range(40))
    for batch in DataLoader(Slow(40, 0), sampler=Picky(), num_workers=1):
        step()
    """
    assert timed(source, machine=Machine(cores=8)).only("input-starved", "for batch in", ["`Picky`"]).diff is None


def test_saves_in_the_loop(timed):
    source = """
    import io
    state = [torch.rand(4) for _ in range(1500)]
    end = time.time() + 2.5
    while time.time() < end:
        step(0.01)
        torch.save(state, io.BytesIO())
    """
    timed(source).only("checkpoint-stall", "torch.save")


def test_saves_in_a_thread_that_holds_the_gil(timed):
    source = """
    import io, threading
    state = {"history": list(range(1_500_000))}
    def save():
        torch.save(state, io.BytesIO())
    end = time.time() + 5
    while time.time() < end:
        saver = threading.Thread(target=save); saver.start()
        while saver.is_alive():
            step(0.005)
    """
    run = timed(source)
    # The loop's own lines get a part too, since a sample can slip in just as the GIL comes free.
    first = run.diagnosis.findings[0]
    assert (first.id, "torch.save" in run.line(first.location)) == ("checkpoint-stall", True)
    assert "another thread" in first.title


def test_an_optimizer_on_the_cpu(timed):
    source = """
    master = nn.Parameter(torch.zeros(8_000_000)); master.grad = torch.ones_like(master)
    offloaded = torch.optim.Adam([master])
    end = time.time() + 3
    while time.time() < end:
        step(0.005)
        offloaded.step()
    """
    timed(source).only("host-work", "offloaded.step()", ["optimizer on the CPU"])


def test_collections(timed):
    source = """
    import gc
    for _ in range(25):
        step(0.05)
        drain()
        gc.collect()
    """
    timed(source).only("gc-pause", "gc.collect()", ["Remove"])


TINY = """
net = nn.Sequential(*(mlp() for _ in range(10))).cuda(); optimizer = sgd(net)
end = time.time() + 2.5
while time.time() < end:
    learn(optimizer, net(torch.rand(8, 8).cuda()))
"""


def test_tiny_kernels_name_their_modules(timed):
    run = timed(TINY)
    assert run.only("launch-bound", "net(torch", ["`Linear`", "(8, 8)"]).speedup_is_ceiling
    assert any("(Linear)" in module.label for module in run.diagnosis.groups[0].idle_modules)


def test_tiny_kernels_under_data_parallel(timed):
    run = timed(TINY.replace("; optimizer", "; net = nn.DataParallel(net); optimizer"), gpus=2)
    assert "compile" not in run.only("launch-bound", says=["DistributedDataParallel"]).fix


def test_anomaly_detection(timed):
    timed("torch.autograd.set_detect_anomaly(True)" + TINY).only("debug-mode", "set_detect_anomaly")


def test_blocking_launches(timed):
    timed(TINY, env={"CUDA_LAUNCH_BLOCKING": "1"}).only("debug-mode", says=["CUDA_LAUNCH_BLOCKING"])


COMPILED = """
import gpuwatch
from support.kernels import kernel
def backend(graph, inputs):
    time.sleep(0.25)
    return graph.forward
scaled = torch.compile(lambda x, name: x * len(name), backend=backend)
for number in range(70):
    scaled(torch.ones(2), "x" * ({}))
    kernel(0.03)
    gpuwatch.step()
"""
COMPILES = {"gpus": 1}


def test_recompiles_give_dynamos_reason(lab):
    lab.run(COMPILED.format("number // 10"), **COMPILES).only("recompiling", "scaled(", ["== 'xxxxx'", "6 times"])


def test_the_first_compile_and_one_more_are_start_up(lab):
    run = lab.run(COMPILED.format("number > 20"), **COMPILES)
    assert run.is_healthy()
    assert run.diagnosis.devices[0].idle_by_cause.get("recompiling", 0) < 0.05


def test_a_fault_that_sets_in_late(timed):
    source = """
    for number in range(260):
        step()
        if number > 215:
            time.sleep(0.08)
    """
    finding = timed(source).only("host-work", "time.sleep(0.08)", ["the time from"])
    assert finding.share > 0.6


EVALUATION = """
for epoch in range(3):
    for _ in range(30):
        step()
    with torch.no_grad():
        for batch in DataLoader(Slow(12, 0 if FIXED else 0.05)):
            net(torch.rand(8, 8).cuda())
            kernel(0.02)
"""


def test_a_fault_in_evaluation_alone(timed):
    run = timed(EVALUATION, machine=Machine(cores=8))
    run.only("input-starved", "for batch in", ["100% was in evaluation"])
    gpu = run.diagnosis.devices[0]
    assert gpu.busy_share > 0.8
    assert gpu.ledger["evaluation"] > 0.25
    fixed = timed(EVALUATION, "--fixed")
    assert fixed.is_healthy()
    comparison = compare(run.diagnosis, fixed.diagnosis)
    assert comparison.speedup == pytest.approx(comparison.predicted_speedup, rel=0.25)
    assert comparison.speedup > 1.15


@pytest.mark.parametrize(
    ("body", "unit", "seconds", "forwards"),
    [
        ("for _ in range(3):\n    net(x).sum().backward(); kernel(0.02)\noptimizer.step()", "optimizer step", 0.06, 3),
        ("step(); second.step()", "optimizer step", 0.02, 1),
        ("with torch.no_grad():\n    net(x); kernel(0.03)", "forward pass", 0.03, 1),
        ("kernel(0.03); gpuwatch.step()", "marked step", 0.03, None),
    ],
    ids=["accumulation", "two-optimizers", "inference", "marked"],
)
def test_steps_are_found(timed, body, unit, seconds, forwards):
    source = "import gpuwatch\nx, second = torch.rand(8, 8).cuda(), sgd(net)\nend = time.time() + 2\n"
    run = timed(source + "while time.time() < end:\n" + textwrap.indent(body, "    "))
    pace = run.diagnosis.pace
    assert run.is_healthy()
    assert (pace.unit, pace.forwards_per_step) == (unit, forwards)
    assert pace.step_seconds == pytest.approx(seconds, rel=0.2)


CAPTURED = """
import ctypes
for _ in range(4):
    step()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    launch = ctypes.CDLL("libcuda.so.1").simLaunchKernel
    launch(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_double(0.03))
"""


def test_a_captured_step_is_counted_in_replays(timed):
    run = timed(CAPTURED + "for _ in range(60):\n    graph.replay(); drain()")
    assert run.is_healthy()
    assert (run.diagnosis.pace.unit, run.diagnosis.pace.step_seconds) == ("graph replay", pytest.approx(0.03, rel=0.2))


def test_too_short_to_judge(timed):
    diagnosis = timed("for _ in range(6):\n    step()\n    time.sleep(0.05)").diagnosis
    assert (diagnosis.findings, diagnosis.devices[0].busy_share) == ([], None)
    assert "too short to judge timing" in diagnosis.notes[0]


def test_more_gpus_would_only_starve_too(timed):
    run = timed("for batch in DataLoader(Slow(35, 0.05)):\n    step()", gpus=2)
    assert run.faults == ["input-starved", "not-parallelized"]


FULL = "for _ in range(50):\n    step(0.04)"


@pytest.mark.parametrize(
    ("loader", "says"),
    [("DataLoader(Stream())", "get_worker_info"), ("DataLoader(Slow(35, 0.05), collate_fn=on_gpu)", "CPU tensors")],
    ids=["iterable", "cuda-in-dataset"],
)
def test_no_diff_where_workers_alone_would_break_the_training(timed, loader, says):
    source = f"""
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Slow(35, 0.05).__getitem__, range(35))
    on_gpu = lambda rows: torch.tensor(rows).cuda()
    for batch in {loader}:
        step()
    """
    assert timed(source).only("input-starved", says=[says]).diff is None


def test_a_loader_that_is_started_over_for_each_batch(timed):
    source = """
    loader = DataLoader(Slow(2, 0.03), num_workers=1)
    for _ in range(20):
        next(iter(loader))
        step()
    """
    assert timed(source).only("worker-respawn", "next(iter", ["iterator once"]).diff is None


def test_one_set_up_between_two_stages_is_no_pattern(timed):
    assert timed("for stage in range(2):\n    time.sleep(0.8)\n    for _ in range(40):\n        step()").is_healthy()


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


def test_pinning(lab, timed):
    source = """
    images = torch.zeros(4 << 20)
    for rows in DataLoader(range(150), collate_fn=lambda _: images.expand(1, -1)):
        copies = [rows.cuda() for _ in range(10)]
        step(0.02)
    """
    finding = timed(source).only("slow-copy", "rows.cuda()", ["pin_memory=True"])
    assert lab.run(lab.apply(finding.diff), gpus=1).is_healthy()


READS = """
import io
scalar, large = torch.ones((), device="cuda"), torch.ones(40 << 20, device="cuda")
host = torch.empty(40 << 20)
def keep():
    host.copy_(large)
    torch.save([torch.ones(1) for _ in range(100)], io.BytesIO())
end = time.time() + 2.5
while time.time() < end:
    step(0.01)
"""


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("total = [scalar.item() for _ in range(3000)]", "host-sync"),
        ("for _ in range(3000): scalar.cpu()", "host-sync"),
        ("host.copy_(large)", "slow-copy"),
    ],
)
def test_many_reads_or_one_long_copy(timed, line, fault):
    timed(f"{READS}    {line}").only(fault, line)


def test_the_copies_for_a_save_are_part_of_it(timed):
    timed(f"{READS}    keep()").only("checkpoint-stall")


@pytest.mark.parametrize(
    ("gpu", "found"),
    [
        (NvmlDevice(0, percent=100, clock=1500, reasons=0x4), []),
        (NvmlDevice(0, "GeForce", percent=100, clock=1700, top_clock=2100, reasons=0x20), []),
        (NvmlDevice(0, percent=100, sm_activity=10), ["underfilled"]),
        (NvmlDevice(0, percent=100, sm_activity=77), []),
    ],
    ids=["power-cap", "below-a-top-clock-that-it-never-reaches", "one-thread", "large-matmul"],
)
def test_what_only_nvml_shows(timed, gpu, found):
    assert timed(FULL, machine=Machine([gpu])).faults == found


def test_a_gpu_that_is_hot_from_the_start_gets_no_made_up_cost(timed):
    finding = timed(FULL, env={"SIM_GPU_HOT": "0"}).only("throttled", says=["990 MHz", "top clock of 1,980"])
    assert (finding.share, finding.speedup) == (None, None)


def test_a_gpu_that_gets_hot_is_measured_against_its_own_clock(timed):
    heat = """
    import pynvml
    pynvml.nvmlDeviceGetClockInfo = lambda gpu, kind: 1350
    pynvml.nvmlDeviceGetCurrentClocksEventReasons = lambda gpu: 0x20
    """
    gpu = NvmlDevice(0, "GeForce", percent=100, clock=1800, top_clock=2100)
    finding = timed(FULL + textwrap.dedent(heat) + FULL, machine=Machine([gpu])).only("throttled", says=["1,800 MHz"])
    assert finding.share == pytest.approx(0.125, abs=0.04)


@pytest.mark.parametrize(("setting", "fault"), [("1", "debug-mode"), ("0", "launch-bound")])
def test_launch_blocking_counts_as_it_was_when_cuda_started(lab, setting, fault):
    source = f"""os.environ["CUDA_LAUNCH_BLOCKING"] = "{setting}"
torch.ones(1).cuda()
os.environ["CUDA_LAUNCH_BLOCKING"] = "{1 - int(setting)}"
"""
    lab.run(source + TINY, gpus=1, env={"CUDA_LAUNCH_BLOCKING": str(1 - int(setting))}).only(fault)


CUDA_GRAPHS = """
net = torch.compile(mlp().cuda(), mode="reduce-overhead", dynamic=True)
import gpuwatch
with torch.no_grad():
    for number in range(500):
        net(torch.rand(16 + (number % 2 if FIXED else number // 2), 8, device="cuda"))
        kernel(0.004)
        gpuwatch.step()
"""


def test_cuda_graphs_that_are_recorded_again_and_again(timed):
    timed(CUDA_GRAPHS, timeout=200).only("recompiling", "net(torch", ["CUDA graph", "fixed shapes"])
    assert timed(CUDA_GRAPHS, "--fixed", timeout=200).is_healthy()
