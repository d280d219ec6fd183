"""The GPU waits because the host is too slow at launching kernels."""

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.rules import Family, Findings, MeasuredRun, Rule
from gpuwatch.analysis.rules.helpers import data_parallels, heaviest
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.source import syntax
from gpuwatch.analysis.source.frameworks import framework_of
from gpuwatch.analysis.timing.activities import LAUNCHING, Activity, runs_the_model
from gpuwatch.analysis.timing.ledger import launches_block
from gpuwatch.recording import sources

_WORTH_FUSING = 0.15


@Rule(causes.LAUNCH_BOUND, Family.TIMING, needs=(sources.MODULES, sources.OPERANDS))
def launch_bound(run: MeasuredRun) -> Findings:
    """Cause: kernels finish faster than Python launches them.
    Proof: the GPU is idle while the host runs operations on its tensors. Lines that take much time and launch nothing
    do not count, even inside forward. The finding names the modules, or the line if most launches are outside them.
    Fix: use a larger batch, or `torch.compile(mode="reduce-overhead")`. The estimated speed-up is an upper limit.
    """
    if (stall := find_stall(run, causes.LAUNCH_BOUND)) is None:
        return
    process, samples = stall.process, stall.samples
    outside = samples.where(s for s in samples.by_stack(stall.weights) if not runs_the_model(process.stacks.frames(s)))
    if stall.share_in(outside) > 0.5 and (lines := samples.hot_lines(stall.weights * outside)):
        yield stall.finding(
            "launching many small GPU operations one by one",
            [
                "These operations are outside the model, and each ends before Python has launched the next.",
                *stall.other_lines(),
            ],
            "Replace the Python loop with a few operations on whole tensors, or with `torch._foreach_*` for a list of "
            "them. Or compile that function with `torch.compile`.",
            process.code.location_of(lines[0][0]),
            speedup_is_ceiling=True,
        )
        return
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
