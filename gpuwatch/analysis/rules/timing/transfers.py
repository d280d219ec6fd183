"""The GPU waits while the host reads values from it, or copies tensors to or from it."""

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.rules import Family, Findings, MeasuredRun, Rule
from gpuwatch.analysis.rules.helpers import quote_line
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.frameworks import PLAIN, framework_of
from gpuwatch.analysis.source.loader_edits import change_loader
from gpuwatch.analysis.timing.activities import Activity, copies_to_host
from gpuwatch.analysis.timing.transfers import CountedTransfer
from gpuwatch.recording.facts import Loader

KEEP_ON_GPU = "If there is room, keep this data on the GPU and do the work there, so that nothing has to be copied."
_MANY = 4  # for each pass through the model


@Rule(causes.HOST_SYNC, Family.TIMING)
def host_sync(run: MeasuredRun) -> Findings:
    """Cause: many blocking reads in each step: `.item()`, `.tolist()`, `float(x)`, `if x`, or `.cpu()` in a loop.
    Proof: the GPU is idle during the reads, or just after each of many reads. They are counted on every thread, and
    only for tensors on a GPU. One long read is not reported, because the GPU is busy during it.
    Fix: reduce the values on the GPU and read the result once.
    """
    if (stall := find_stall(run, causes.HOST_SYNC)) is None:
        return
    reads = (each for each in stall.samples.transfers if each.activity == Activity.READING_VALUES)
    most = next((each for each in reads if stall.samples.per_pass(each.count) >= _MANY), None)
    frame = (most and most.line) or stall.frame
    read = words.code(frame.code) if frame and frame.code else "Each read"
    fact = f"{read} makes the host wait for the GPU, which then has nothing queued until the next launch."
    yield stall.finding(
        "reading values back from the GPU one by one",
        [fact, *([describe_transfer(stall, most)] if most else stall.other_lines())],
        "Do the arithmetic on the GPU, over whole tensors, and read one result: "
        "`x.sum().item()` in place of a loop of `.item()`. "
        "Keep running totals and flags as tensors, and read them only when you log.",
        stall.process.code.location_of(frame),
        numbers=_numbers(stall, most),
    )


@Rule(causes.SLOW_COPY, Family.TIMING)
def slow_copy(run: MeasuredRun) -> Findings:
    """Cause: blocking copies between the host and the GPU.
    Proof: the GPU is idle during the copies. The finding gives their direction, their size and their number.
    Fix: it depends on the copy. Keep data on the GPU if it goes back and forth or never changes. Join many small copies
    into one. For batches, use `pin_memory=True` and `non_blocking=True`. (diff)
    """
    if (stall := find_stall(run, causes.SLOW_COPY)) is None:
        return
    copy, changes = largest_transfer(stall), list[edits.Edit]()
    frame = (copy and copy.line) or stall.frame
    facts = [describe_transfer(stall, copy)] if copy else []
    to_host = copy.fact.to_host if copy else bool(frame and copies_to_host(frame))
    if to_host:
        fix = f"{KEEP_ON_GPU} If the host needs it, copy it less often, or copy only the part that is needed."
    elif copy and copy.fact.repeats_source:
        facts.append("It is the same, unchanged tensor each time.")
        fix = (
            "Copy it to the GPU once, before the loop. In a module, make it a buffer with `register_buffer`. "
            "If it does not fit there, call `.pin_memory()` on it once and copy with `non_blocking=True`."
        )
    elif copy and copy.is_small and stall.samples.per_pass(copy.count) >= _MANY:
        fix = "Join these small tensors on the host and copy them once, or create them on the GPU with `device=`."
    elif copy and copy.fact.pinned:
        fix = f"The source is already pinned, so {_how_to_not_block(stall, copy)}. Or send a smaller dtype."
    else:
        facts.append("A copy from pageable memory is staged through the CPU, and nothing is queued meanwhile.")
        fix, changes = _pin_the_source(stall, copy)
    yield stall.finding(
        "copying from the GPU to the host" if to_host else "copying from the host to the GPU",
        [*facts, *stall.other_lines()],
        fix,
        stall.process.code.location_of(frame),
        numbers=_numbers(stall, copy),
        diff=edits.diff(changes),
    )


def _pin_the_source(stall: Stall, copy: CountedTransfer | None) -> tuple[str, list[edits.Edit]]:
    process, frame = stall.process, (copy and copy.line) or stall.frame
    pin, changes = "Keep the source in pinned memory (`pin_memory=True`, or `.pin_memory()` once)", list[edits.Edit]()
    loaders = process.facts.by_id(Loader).values()
    if loader := next((each for each in loaders if not each.pinned), None):
        where, changes = change_loader(process, loader, pin_memory=True)
        pin = f"Pass {where}"
    elif loaders:
        pin = (
            "The DataLoader's `pin_memory=True` did not reach this tensor. Give a batch of your own class a "
            "`pin_memory()` method, and do not convert a batch on the host after it was pinned. Then keep it pinned"
        )
    if frame and changes:
        for call in syntax.calls_on_line(process, frame, "to", "cuda"):
            changes += edits.set_keywords(call, non_blocking=True)
    smaller = "Sending a smaller dtype and converting it on the GPU helps too."
    return f"{pin}, and {_how_to_not_block(stall, copy)}. {smaller}", changes


def _how_to_not_block(stall: Stall, copy: CountedTransfer | None) -> str:
    """Where the framework makes the copy, only its own setting can change it."""
    by_user = any(frame.user for frame in stall.process.stacks.frames(copy.fact.stack)[-1:]) if copy else False
    return (PLAIN if by_user else framework_of(stall.process)).copy_without_blocking


def largest_transfer(stall: Stall) -> CountedTransfer | None:
    """The copy on the line with the most of this stall's idle time."""
    idle = {frame.place: seconds for frame, seconds in stall.samples.hot_lines(stall.weights)}
    copies = [each for each in stall.samples.transfers if each.activity != Activity.READING_VALUES]
    on_its_lines = [each for each in copies if each.line and each.line.place in idle]
    return max(on_its_lines, key=lambda each: (idle[each.line.place] if each.line else 0, each.seconds), default=None)


def describe_transfer(stall: Stall, transfer: CountedTransfer) -> str:
    per_pass, direction = (
        stall.samples.per_pass(transfer.count),
        "GPU to the host" if transfer.fact.to_host else "host to the GPU",
    )
    how_often = f"about {words.times(max(round(per_pass), 1))} for each call of the model"
    if per_pass < 2 / 3:
        how_often = f"about once in {words.count(1 / per_pass, 'call')} of the model"
    place = quote_line(stall.process, transfer.line) if transfer.line else "A library"
    return f"{place} moves {words.size(transfer.size)} from the {direction} {how_often}."


def _numbers(stall: Stall, transfer: CountedTransfer | None) -> dict[str, float]:
    if transfer is None:
        return {}
    return {"transfers_per_pass": stall.samples.per_pass(transfer.count), "bytes_per_transfer": float(transfer.size)}
