"""The host works for the GPU, but too slowly: it launches, reads and copies."""

from __future__ import annotations

from collections.abc import Iterator

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.activities import LAUNCHING, Activity, copies_to_host
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.ledger import launches_block
from gpuwatch.analysis.model import BUSY, Finding
from gpuwatch.analysis.rules.common import data_parallels, heaviest
from gpuwatch.analysis.rules.loader_settings import change_loader
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.recording.facts import Loader

_WORTH_FUSING = 0.15


def host_sync(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "host-sync")) is None:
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


def slow_copy(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "slow-copy")) is None:
        return
    program, frame = stall.program, stall.frame
    if frame and copies_to_host(frame):
        fix = "Copy less, or less often; or copy into a tensor made with `pin_memory=True`, with `non_blocking=True`."
        yield stall.finding("copying from the GPU to the host", stall.other_lines(), fix)
        return
    changes: list[edits.Edit] = []
    pin = "Keep the source in pinned memory (`pin_memory=True`, or `.pin_memory()` once)"
    if loader := next((each for each in program.log.by_id(Loader).values() if not each.pinned), None):
        where, changes = change_loader(program, loader, pin_memory=True)
        pin = f"Pass {where}"
    if frame and changes:
        for copy in syntax.calls_on_line(program, frame, "to", "cuda"):
            changes += edits.set_keywords(copy, non_blocking=True)
    fact = "A blocking copy from pageable memory is staged through the CPU, and nothing is queued meanwhile."
    yield stall.finding(
        "copying from the host to the GPU",
        [fact, *stall.other_lines()],
        f"{pin}, and copy with `non_blocking=True`. Sending a smaller dtype and converting on the GPU helps too.",
        diff=edits.diff(changes),
    )


def launch_bound(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "launch-bound")) is None:
        return
    program, samples = stall.program, stall.samples
    call = heaviest(program.calls)
    shares = {activity: stall.share_in(samples.activity == activity) for activity in LAUNCHING}
    parts = (f"{words.percent(share)} in {activity.label}" for activity, share in shares.items() if share >= 0.01)
    facts = [f"The GPU finishes each kernel before the host has launched the next: {words.listing(parts)}."]
    if modules := [module for module, _ in samples.hot_modules(stall.weights)]:
        kinds = words.listing((f"`{program.kind(module)}`" for module in modules), 3)
        names = words.listing(f"`{program.label(module)}`" for module in modules[:3])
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
        program.locate(call.site.stack) if call else None,
        at_the_line=False,
        modules=[program.path(module) for module in modules[:5]],
        speedup_is_ceiling=True,
    )


def _how_to_launch_less(stall: Stall) -> str:
    program, room = stall.program, max(int(1 / max(stall.account.shares[BUSY], 0.05)), 2)
    larger = f"Raise the batch size: up to about {room} times as large should take little longer a step."
    if any(wrapper.calls and wrapper.device_ids[1:] for wrapper in data_parallels(program)):
        return (
            f"{larger} Or use `DistributedDataParallel`: "
            "DataParallel copies the model at every call, and its replicas share one GIL to launch with."
        )
    if program.compiles:
        return f'{larger} Or launch fewer kernels by compiling with `mode="reduce-overhead"` and removing graph breaks.'
    how = "torch_compile=True" if framework_of(program) == "trainer" else 'torch.compile(model, mode="reduce-overhead")'
    return f"{larger} Or launch fewer kernels with `{how}`."


def debug_mode(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "debug-mode")) is None:
        return
    program = stall.program
    if launches_block(stall.samples):
        found = syntax.strings(program, "CUDA_LAUNCH_BLOCKING")
        what, why = "`CUDA_LAUNCH_BLOCKING`", "makes the host wait for every kernel"
        fix = "Unset `CUDA_LAUNCH_BLOCKING`."
    else:
        found = syntax.calls_to(program, "detect_anomaly") + syntax.keywords(program, "detect_anomaly")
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
