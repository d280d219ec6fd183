"""The GPU waits because the host is too slow at launching kernels, reading values or copying tensors."""

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.rules import Family, Findings, MeasuredRun, Rule
from gpuwatch.analysis.rules.helpers import data_parallels, heaviest
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.frameworks import framework_of
from gpuwatch.analysis.source.loader_edits import change_loader
from gpuwatch.analysis.timing.activities import LAUNCHING, Activity, copies_to_host
from gpuwatch.analysis.timing.ledger import launches_block
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Loader

_WORTH_FUSING = 0.15


@Rule(causes.HOST_SYNC, Family.TIMING)
def host_sync(run: MeasuredRun) -> Findings:
    """Cause: many blocking reads in each step: `.item()`, `.tolist()`, `float(x)`, `if x`, or `.cpu()` in a loop.
    Proof: the GPU is idle at the reads themselves. One long read is not reported, because the GPU is busy during it.
    Fix: reduce the values on the GPU and read the result once.
    """
    if (stall := find_stall(run, causes.HOST_SYNC)) is None:
        return
    read = words.code(stall.frame.code) if stall.frame and stall.frame.code else "Each read"
    fact = f"{read} makes the host wait for the GPU, which then has nothing queued until the next launch."
    yield stall.finding(
        "reading values back from the GPU one by one",
        [fact, *stall.other_lines()],
        "Do the arithmetic on the GPU, over whole tensors, and read one result: "
        "`x.sum().item()` in place of a loop of `.item()`. "
        "Keep running totals as tensors, and read them only when you log.",
    )


@Rule(causes.SLOW_COPY, Family.TIMING)
def slow_copy(run: MeasuredRun) -> Findings:
    """Cause: blocking copies between the host and the GPU.
    Proof: the GPU is idle inside `.to()`, `.cuda()` or `.cpu()`.
    Fix: use `pin_memory=True` and `non_blocking=True`. (diff)
    """
    if (stall := find_stall(run, causes.SLOW_COPY)) is None:
        return
    process, frame = stall.process, stall.frame
    if frame and copies_to_host(frame):
        fix = "Copy less, or less often; or copy into a tensor made with `pin_memory=True`, with `non_blocking=True`."
        yield stall.finding("copying from the GPU to the host", stall.other_lines(), fix)
        return
    changes: list[edits.Edit] = []
    pin = "Keep the source in pinned memory (`pin_memory=True`, or `.pin_memory()` once)"
    if loader := next((each for each in process.facts.by_id(Loader).values() if not each.pinned), None):
        where, changes = change_loader(process, loader, pin_memory=True)
        pin = f"Pass {where}"
    if frame and changes:
        for copy in syntax.calls_on_line(process, frame, "to", "cuda"):
            changes += edits.set_keywords(copy, non_blocking=True)
    fact = "A blocking copy from pageable memory is staged through the CPU, and nothing is queued meanwhile."
    yield stall.finding(
        "copying from the host to the GPU",
        [fact, *stall.other_lines()],
        f"{pin}, and copy with `non_blocking=True`. Sending a smaller dtype and converting on the GPU helps too.",
        diff=edits.diff(changes),
    )


@Rule(causes.LAUNCH_BOUND, Family.TIMING, needs=(sources.MODULES,))
def launch_bound(run: MeasuredRun) -> Findings:
    """Cause: kernels finish faster than Python launches them.
    Proof: the idle time is spread over forward, backward and the optimizer. The finding names the modules.
    Fix: use a larger batch, or `torch.compile(mode="reduce-overhead")`. The estimated speed-up is an upper limit.
    """
    if (stall := find_stall(run, causes.LAUNCH_BOUND)) is None:
        return
    process, samples = stall.process, stall.samples
    call = heaviest(process.calls)
    shares = {activity: stall.share_in(samples.activity == activity) for activity in LAUNCHING}
    parts = (f"{words.percent(share)} in {activity.label}" for activity, share in shares.items() if share >= 0.01)
    facts = [f"The GPU finishes each kernel before the host has launched the next: {words.listing(parts)}."]
    if modules := [module for module, _ in samples.hot_modules(stall.weights)]:
        kinds = words.listing((f"`{process.modules.kind(module)}`" for module in modules), 3)
        names = words.listing(f"`{process.modules.label(module)}`" for module in modules[:3])
        facts.append(f"In forward, the host was mostly in {kinds} modules, first {names}.")
    if call and call.site.shape:
        facts.append(f"The model's input has shape {words.shape(call.site.shape)}.")
    fix = _how_to_launch_less(stall)
    if shares[Activity.OPTIMIZER] > _WORTH_FUSING:
        fix += " A `fused=True` optimizer helps too."
    yield stall.finding(
        "because Python cannot launch the model's small kernels as fast as they finish",
        facts,
        fix,
        process.stacks.locate(call.site.stack) if call else None,
        at_the_line=False,
        modules=[process.modules.path(module) for module in modules[:5]],
        speedup_is_ceiling=True,
    )


def _how_to_launch_less(stall: Stall) -> str:
    process, room = stall.process, max(int(1 / max(stall.ledger.shares[causes.BUSY], 0.05)), 2)
    larger = f"Raise the batch size: a batch up to about {room} times as large should make a step only a little slower."
    if any(wrapper.calls and wrapper.device_ids[1:] for wrapper in data_parallels(process)):
        return (
            f"{larger} Or use `DistributedDataParallel`: "
            "DataParallel copies the model at every call, and its replicas share one GIL."
        )
    if process.calls.some_compiled:
        return f'{larger} Or launch fewer kernels by compiling with `mode="reduce-overhead"` and removing graph breaks.'
    return f"{larger} Or launch fewer kernels with `{framework_of(process).compile}`."


@Rule(causes.DEBUG_MODE, Family.TIMING)
def debug_mode(run: MeasuredRun) -> Findings:
    """Cause: anomaly detection or `CUDA_LAUNCH_BLOCKING`.
    Proof: the GPU is idle in the model's own work while one of them is on. What counts for the variable is its value
    when CUDA started.
    Fix: switch it off.
    """
    if (stall := find_stall(run, causes.DEBUG_MODE)) is None:
        return
    process = stall.process
    if launches_block(stall.samples):
        found = syntax.strings(process, "CUDA_LAUNCH_BLOCKING")
        what, why = "`CUDA_LAUNCH_BLOCKING`", "makes the host wait for every kernel"
        fix = "Unset `CUDA_LAUNCH_BLOCKING`."
    else:
        found = syntax.calls_to(process, "detect_anomaly") + syntax.keywords(process, "detect_anomaly")
        what, why = "anomaly detection", "records a traceback for every operation and checks every gradient"
        fix = "Remove `set_detect_anomaly(True)`, or `detect_anomaly`, once the debugging is done."
    yield stall.finding(
        f"launching kernels with {what} on",
        [f"{words.sentence(what)} {why}. Some of this time may remain without it."],
        fix,
        found[0].location if found else None,
        at_the_line=False,
        speedup_is_ceiling=True,
    )
