"""gpuwatch beside torch's real CUDA code: what it must not disturb, and what it must still see."""

import pytest

import gpuwatch
import twin_gpu
from support.cases import CASES, mistake
from support.machine import Machine, NvmlDevice

TRAIN = """
from support.kernels import kernel
net = mlp().cuda(); optimizer = sgd(net)
def train(steps=60):
    for _ in range(steps):
        learn(optimizer, net(torch.rand(8, 8, device="cuda")))
        kernel(0.03)
"""
RANKS = """
import torch.distributed as dist
RANK = int(os.environ["RANK"])
"""


def samples(run):
    return gpuwatch.load(run.path).tables["probes"]


def test_no_context_is_made(lab):
    source = """
has_context = lambda: [torch._C._cuda_hasPrimaryContext(index) for index in range(2)]
time.sleep(0.2)
assert not torch.cuda.is_initialized()
torch.cuda.init(); time.sleep(0.2)
assert has_context() == [False, False]
torch.cuda.set_device(1)
"""
    run = lab.run(source + TRAIN + "train(10)\nassert has_context() == [False, True]")
    assert (run.codes, run.stderr, set(samples(run)["asked"])) == ([0], "", {0, 0b10})


def test_captures_survive_whoever_begins_them(lab):
    source = """
import ctypes
sys.modules["cupy"] = ctypes  # which makes the same calls
runtime, side = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream()
with torch.cuda.stream(side):
    train(5)
for _ in range(15):
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
        time.sleep(0.03)
    stream = ctypes.c_void_p(side.cuda_stream)
    assert runtime.cudaStreamBeginCapture(stream, 0) == 0
    time.sleep(0.03)
    assert runtime.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())) == 0
"""
    run = lab.run(TRAIN + source, gpus=1)
    assert (run.codes, "gpuwatch" in run.stderr) == ([0], False), run.stderr


def test_the_queue_is_sampled_again_after_a_capture_that_could_not_begin(lab):
    source = """
graph = torch.cuda.CUDAGraph()
try:
    graph.capture_begin()  # on the default stream, which torch refuses
except RuntimeError:
    train()
"""
    run = lab.run(TRAIN + source, gpus=1)
    steady = samples(run).query("phase == 'steady'")
    assert (run.is_healthy(), len(steady) > 30, set(steady["asked"])) == (True, True, {1})


def test_a_query_that_blocks_freezes_neither_the_script_nor_the_recording(lab):
    source = """
import threading
ticks = []
def tick():
    while True:
        ticks.append(time.monotonic()), time.sleep(0.05)
threading.Thread(target=tick, daemon=True).start()
train(5)
kernel(5)
rows = torch.rand(8, device="cuda")
for _ in range(2000): rows = rows + 1
print(max(b - a for a, b in zip(ticks, ticks[1:])))
"""
    run = lab.run(TRAIN + source, gpus=1, env={"SIM_GPU_KEEPS_LOCK": "1"})
    blocked = samples(run).query("asked == 0 and time > 2")
    assert float(run.stdout) < 1
    assert len(blocked) >= 2
    assert set(blocked["location"]) == {f"train.py:{len(run.script.read_text().splitlines()) - 1}"}


def test_only_the_scripts_thread_reads_the_allocator(lab):
    source = """
import threading
read, readers = torch.cuda.memory_stats_as_nested_dict, []
torch.cuda.memory_stats_as_nested_dict = lambda index: readers.append(threading.get_ident()) or read(index)
train(90)
print(len(readers), set(readers) == {threading.get_ident()})
"""
    count, only_this_thread = lab.run(TRAIN + source, gpus=1).stdout.split()
    assert (int(count) >= 2, only_this_thread) == (True, "True")


@pytest.mark.parametrize(
    ("touch", "next_line"),
    [
        ("torch.ones(4).cuda()", "torch.cuda.set_device(RANK)"),
        ("torch.ones(4).cuda()", "__import__('ctypes').PyDLL(None).usleep(600_000)"),
        ("torch.cuda.set_device(0)", "torch.cuda.set_device(RANK)"),
        ("torch.cuda.Stream()", "time.sleep(0.5)"),
    ],
    ids=["then-set-device", "then-a-call-with-the-gil", "set-device-itself", "before-torch-starts-cuda"],
)
def test_a_stray_context_is_blamed_on_the_line_that_made_it(lab, touch, next_line):
    source = f"""
time.sleep(0.5)
{touch}  # this one
{next_line}
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
net = nn.parallel.DistributedDataParallel(mlp().cuda()); optimizer = sgd(net)
for _ in range(5):
    learn(optimizer, net(torch.rand(8, 8).cuda()))
dist.destroy_process_group()
"""
    run = lab.run(RANKS + source, ranks=2)
    location = run.only("stray-context", says=["It holds 5"]).location
    assert location is None if "Stream" in touch else "# this one" in run.line(location)


def test_an_error_in_the_queue_costs_one_warning_and_the_claim_of_health(lab):
    sabotage = "train(5)\nsys.modules['gpuwatch.capture.cuda.driver'].CudaDriver.is_empty = None\ntrain()"
    run = lab.run(TRAIN + sabotage, gpus=1)
    assert (run.codes, run.stderr.count("\n"), run.faults) == ([0], 1, [])
    assert "cannot say if this run is healthy. The recording lacks the GPU queue" in run.diagnosis.headline
    assert run.diagnosis.devices[0].busy_share > 0.9  # by NVML alone


@pytest.mark.parametrize("error", [15, "hang"], ids=["lost", "hang"])
def test_an_nvml_call_that_fails_or_hangs(lab, error):
    errors = dict.fromkeys(["nvmlDeviceGetPowerUsage", "nvmlDeviceGetClockInfo"], error)
    run = lab.run(TRAIN + "train()", gpus=1, machine=Machine([NvmlDevice(0, percent=100, errors=errors)]))
    assert (run.codes, run.stderr.count("\n")) == ([0], 1)
    assert any("NVML" in line for line in run.diagnosis.not_measured)
    assert (run.diagnosis.devices[0].power_mean, run.diagnosis.pace.steps > 20) == (None, True)


def test_doctors_test_passes_and_says_what_it_saw(lab):
    done = lab.gpuwatch("doctor", "--test", gpus=2)
    assert (done.returncode, done.stdout.count("\nok  ")) == (0, 6), done.stdout
    assert all(words in done.stdout for words in ("by CUDA events", "20 of 20", "cuda:1 (free)", "580.0-simulated"))
    assert not any(private in done.stdout for private in ("GPU-5117", str(lab.folder)))


BREAKS_GPUWATCH = """
import sys
if "gpuwatch.selftest.checks" in sys.orig_argv:
    import torch
    from gpuwatch.capture.cuda import driver as cuda_driver
    from gpuwatch.capture.cuda import stream_poller
    from gpuwatch.analysis.timing import ledger
    ledger.Ledger.shares = {"busy": 0.5}
    stream_poller.StreamPoller.is_capturing = lambda self: False
    cuda_driver.CudaDriver.is_capturing = lambda self, stream: False
    cuda_driver._RELAXED_CAPTURE_MODE = 0
"""


def test_doctors_test_fails_on_a_gpuwatch_that_is_wrong(lab):
    lab.write(BREAKS_GPUWATCH, "site/sitecustomize.py", prelude="")
    done = lab.gpuwatch("doctor", "--test", env={"PYTHONPATH": str(lab.folder / "site")})
    assert done.returncode == 1
    assert all(f"FAIL  {check}" in done.stdout for check in ("Busy share at 25%", "CUDA graph capture")), done.stdout


def test_the_twin_gpu_builds_and_shows_one_gpu_as_two(lab, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", lab.environment()["LD_PRELOAD"])
    lab.gpuwatch("run", "--out", "out", CASES / "vae_calls_inner_module.py", env=twin_gpu.environment(2))
    diagnosis = gpuwatch.load(lab.folder / "out").diagnosis
    assert (mistake("vae_calls_inner_module", False, diagnosis), len(diagnosis.devices)) == (None, 2)
