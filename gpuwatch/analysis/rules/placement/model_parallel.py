"""A model's layers span GPUs, which wait for each other."""

from collections.abc import Iterator

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.gpu_shares import shares_by_nvml
from gpuwatch.analysis.gpus.gpu import Gpu, titles
from gpuwatch.analysis.rules import Call, Family, Finding, Findings, MeasuredRun, Process, UnusedGpuRule, thresholds
from gpuwatch.analysis.rules.helpers import data_parallels, gpus_at, heaviest, ids, work_of
from gpuwatch.analysis.source import syntax
from gpuwatch.analysis.source.frameworks import how_to_use_gpus
from gpuwatch.recording.facts import Handoff

_OVERLAPPING = 1.3  # GPUs that take turns have busy shares that add up to at most 1


@UnusedGpuRule("devices-take-turns", Family.PLACEMENT)
def devices_take_turns(run: MeasuredRun, process: Process) -> Findings:
    """Cause: a model's layers span GPUs, by `.to()` or a `device_map`, and each waits for the one before.
    Proof: a layer's input was computed on another GPU, the batch is not cut into micro-batches, and NVML shows no
    overlap. It is `info` if the tensors do not fit one GPU.
    Fix: put a whole copy of the model on each GPU. If it needs several GPUs, use pipelining or FSDP.
    """
    sites = process.calls.sites
    handoffs = [(sites[each.source], sites[each.target]) for each in process.facts.all(Handoff) if each.dependent]
    devices = list(dict.fromkeys(site.device for pair in handoffs for site in pair))
    replicating = {wrapper.id for wrapper in data_parallels(process)}
    calls = [
        call
        for call in process.calls
        if call.site.wrapper not in replicating and (call.site.device in devices or not call.work)
    ]
    gpus = gpus_at(run, process, devices)
    if len(gpus) < 2 or _is_pipelined(calls) or _overlap(run, process, gpus):
        return
    if work_of(calls) < thresholds.MUCH_WORK * work_of(process.calls):
        return
    source, target = handoffs[0]
    parts = [
        f"{words.listing((f'`{name}`' for name in _parts_on(process, calls, device)), 3)} on {gpu.title}"
        for device, gpu in zip(devices, gpus, strict=False)
    ]
    peaks, smallest = sum(gpu.tensor_peak(process) for gpu in gpus), min(gpu.memory or 0 for gpu in gpus)
    ceiling = words.percent(1 / len(gpus))
    facts = [
        f"The layers are spread out: {'; '.join(parts[:4])}.",
        f"`{process.modules.label(target.module)}` on cuda:{target.device} needs the output of what ran on "
        f"cuda:{source.device}, up to `{process.modules.label(source.module)}`. "
        f"So each GPU works {ceiling} of the time at best, on average.",
    ]
    needs_several = bool(smallest) and peaks > 0.9 * smallest and not run.job.virtual
    if needs_several:
        facts.append(f"Its tensors peak at {words.size(peaks)}, which does not fit one GPU's {words.size(smallest)}.")
        fix = (
            f"The model needs several GPUs, so {ceiling} is the ceiling of this layout. To do better, split each batch "
            "into micro-batches with `torch.distributed.pipelining`, or shard the model with FSDP."
        )
    else:
        if not run.job.virtual and smallest and peaks:
            facts.append(f"Its tensors peak at {words.size(peaks)} in all, and one GPU has {words.size(smallest)}.")
        keep = "drop `device_map`, keep it whole" if syntax.keywords(process, "device_map") else "keep it whole"
        fix = (
            f"If the model fits one GPU, {keep}, and give each GPU its own copy and its own part of the batch. "
            f"{how_to_use_gpus(process, len(gpus))}"
        )
    yield Finding(
        severity="info" if needs_several else "warning",
        devices=ids(gpus),
        title=f"{titles(gpus)} take turns: each holds some of the layers, and waits while the "
        f"{words.agreeing(len(gpus) - 1, 'other works', 'others work')}.",
        evidence=facts,
        fix=fix,
        measurements={"gpus_lost": len(gpus) - 1, "peak_bytes": peaks},
        location=process.stacks.locate(target.stack),
        modules=[process.modules.path(site.module) for site in (source, target)],
    )


def _parts_on(process: Process, calls: list[Call], device: int) -> Iterator[str]:
    """The largest parts of the model that ran wholly on one device."""
    working = [call.site for call in calls if call.work]
    mixed = {each.id for site in working if site.device != device for each in process.modules.lineage(site.module)}
    for module in (site.module for site in working if site.device == device):
        whole_parts = (each.id for each in process.modules.lineage(module) if each.id not in mixed)
        yield process.modules.label(next(whole_parts, module))


def _is_pipelined(calls: list[Call]) -> bool:
    """Each layer runs several times for one call of the model, on parts of its batch."""
    whole, layer = heaviest(calls), max(calls, key=lambda call: call.work)
    if whole is None or not whole.site.shape or not layer.site.shape:
        return False
    return layer.count >= 1.5 * whole.count and layer.site.shape[0] < whole.site.shape[0]


def _overlap(run: MeasuredRun, process: Process, gpus: list[Gpu]) -> bool:
    shares = [shares_by_nvml(gpu, run.samples[process].phases) for gpu in gpus]
    return sum(each[causes.BUSY] for each in shares if each) > _OVERLAPPING
