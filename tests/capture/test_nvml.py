"""The NVML adapter against an H100's readings, and against GPUs that lack counters."""

import pynvml
import pytest

from gpuwatch.capture.nvml.adapter import Nvml, NvmlUnavailableError
from support.machine import NO_DRIVER, Machine, NvmlDevice, sample
from support.replay import START, read_trace

LACKING = pynvml.NVML_ERROR_NOT_SUPPORTED


@pytest.fixture
def open_nvml():
    original, missing = dict(vars(pynvml)), []

    def open_with(machine):
        machine.install_nvml()
        return Nvml(lambda *reason: missing.append(reason)), missing

    yield open_with
    vars(pynvml).update(original)


def test_an_h100s_counters_come_back_as_they_were(open_nvml):
    gpu = NvmlDevice(0)
    nvml, _ = open_nvml(Machine([gpu]))
    for _, *readings in read_trace("slow_dataset")["nvml"]:
        gpu.percent, gpu.memory, gpu.watts, gpu.clock, gpu.reasons = readings
        assert list(nvml.counters(0)) == [*readings, None]


def test_the_drivers_ring_of_samples_yields_each_once(open_nvml):
    recorded = [(START + time, percent) for time, percent in read_trace("slow_dataset")["nvml_driver_samples"]]
    nvml, missing = open_nvml(Machine([NvmlDevice(0)]))
    read = []
    for until in (*range(0, len(recorded), 3), len(recorded), len(recorded)):
        ring = [sample(*each) for each in recorded[max(until - 70, 0) : until]]
        # As a ring, so not in order.
        pynvml.nvmlDeviceGetSamples = lambda *_, ring=ring: (1, ring[5:] + ring[:5])
        read += nvml.samples(0)
    assert [percent for _, percent in read] == [percent for _, percent in recorded]
    assert [time for time, _ in read] == pytest.approx([time for time, _ in recorded], abs=1e-5)
    assert missing == []


def test_nothing_new_is_no_error(open_nvml):
    nvml, missing = open_nvml(Machine([NvmlDevice(0)]))
    assert (nvml.samples(0), missing) == ([], [])


def test_a_counter_that_a_gpu_lacks_is_none_and_is_named_once(open_nvml):
    lacking = ["nvmlDeviceGetUtilizationRates", "nvmlDeviceGetSamples", "nvmlDeviceGetComputeRunningProcesses"]
    nvml, missing = open_nvml(Machine([NvmlDevice(0, mig=True, errors=dict.fromkeys(lacking, LACKING))]))
    for _ in range(2):
        assert (nvml.counters(0)[:2], nvml.samples(0), nvml.processes(0)) == ((None, 530), [], None)
    assert nvml.gpus[0].mig
    assert [name for name, _, is_fault in missing if not is_fault] == [
        "utilization",
        "SM activity",
        "driver samples",
        "processes",
    ]


def test_windows_gives_no_memory_for_a_process(open_nvml):
    nvml, _ = open_nvml(Machine([NvmlDevice(0, processes=[(7, None)])]))
    assert nvml.processes(0) == {7: [None]}


def test_no_driver(open_nvml):
    with pytest.raises(NvmlUnavailableError, match="no NVIDIA driver"):
        open_nvml(NO_DRIVER)


@pytest.mark.parametrize(
    "error",
    [UnicodeDecodeError("utf-8", b"\xf8", 0, 1, "invalid start byte"), pynvml.NVMLLibraryMismatchError("mismatch")],
    ids=lambda error: type(error).__name__,
)
def test_an_error_that_is_not_nvmls_own_costs_one_counter(open_nvml, error):
    failing = ["nvmlDeviceGetName", "nvmlDeviceGetMigMode", "nvmlDeviceGetComputeRunningProcesses"]
    nvml, missing = open_nvml(Machine([NvmlDevice(0, percent=40, errors=dict.fromkeys(failing, error))]))
    assert (nvml.gpus[0].name, nvml.processes(0), nvml.counters(0).percent) == ("GPU", None, 40)
    assert {"name", "processes"} <= {name for name, _, _ in missing}


@pytest.mark.parametrize("gone", ["Throttle", "Event"])
@pytest.mark.parametrize("from_where", ["pynvml", "the driver"])
def test_the_clocks_reasons_under_either_name(open_nvml, gone, from_where):
    name = f"nvmlDeviceGetCurrentClocks{gone}Reasons"
    nvml, _ = open_nvml(Machine([NvmlDevice(0, reasons=0x20, errors={name: pynvml.NVML_ERROR_FUNCTION_NOT_FOUND})]))
    if from_where == "pynvml":
        delattr(pynvml, name)
    assert nvml.counters(0).reasons == 0x20
