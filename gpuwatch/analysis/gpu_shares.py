"""Each GPU's time as shares: from its ledger, or from NVML alone where it has none."""

from collections import defaultdict

from gpuwatch.analysis import causes
from gpuwatch.analysis.blind_spots import all_work_was_seen
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.timing.phases import PHASE_NAMES, Phase, Phases, find_phases

Shares = dict[str, float]


def gpu_shares(run: MeasuredRun, gpu: Gpu, unused: str) -> tuple[Shares, Shares] | None:
    """Shares of training and of the whole run. `unused` is the entry for time in which the model ran elsewhere."""
    process = next(iter(gpu.processes), run.lead)
    phases = run.samples[process].phases if process else find_phases(run.job.all_processes[0], run.job.seconds)
    if ledger := run.ledgers.get(gpu):
        shares, renamed = ledger.shares, causes.OTHER_GPU
    elif gpu.processes and (gpu.others_work or not run.samples[gpu.processes[0]].long_enough):
        return None  # NVML cannot tell this run's work from another program's, or from its start-up
    elif by_nvml := shares_by_nvml(gpu, phases):
        shares, renamed = by_nvml, "" if gpu.processes else causes.UNEXPLAINED
        if gpu.others and not gpu.processes and all_work_was_seen(run.job, gpu):  # then that work was not this run's
            shares = {causes.BUSY: 0.0, causes.UNEXPLAINED: 1.0}
    else:
        return None
    named: Shares = defaultdict(float)
    for entry, share in shares.items():
        named[unused if entry == renamed else entry] += share
    shares = {entry: share for entry, share in named.items() if share or entry == causes.BUSY}
    return with_hang(shares, phases) if gpu.processes else shares, whole_run(shares, phases)


def shares_by_nvml(gpu: Gpu, phases: Phases) -> Shares | None:
    """For a GPU whose queue was not sampled: of steady time, or of the whole run if that had none."""
    covered, busy = gpu.busy_between(phases.edges)
    steady = phases.kinds == Phase.STEADY
    rows = steady if covered[steady].sum() else phases.kinds != Phase.HUNG
    if not covered[rows].sum():
        return None
    share = min(float(busy[rows].sum() / covered[rows].sum()), 1.0)
    return {causes.BUSY: share, causes.UNEXPLAINED: 1 - share}


def with_hang(shares: Shares, phases: Phases) -> Shares:
    """A hang is part of training, and its GPUs compute nothing, whatever NVML reads while they wait in NCCL."""
    hung = phases.seconds(Phase.HUNG)
    if not hung:
        return shares
    part = hung / (hung + phases.seconds(Phase.STEADY))
    return {entry: share * (1 - part) for entry, share in shares.items()} | {causes.HANG: part}


def whole_run(shares: Shares, phases: Phases) -> Shares:
    """Spreads shares of steady time over the part of the run that was judged, and adds the other phases."""
    total, steady = float(phases.edges[-1]) - phases.seconds(Phase.EARLIER), phases.seconds(Phase.STEADY)
    if not steady:
        return shares
    others = {name: phases.seconds(phase) / total for phase, name in PHASE_NAMES.items() if phase != Phase.EARLIER}
    ledger = {entry: share * steady / total for entry, share in shares.items()} | others
    return {entry: share for entry, share in ledger.items() if share or entry == causes.BUSY}
