"""The ranks of a job are on the wrong GPUs, or too few."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of, how_to_use_gpus, settings_call
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import crashed_with, free_boards, ids, quote_line, ranks_named, what_was_seen
from gpuwatch.analysis.rules.placement import chosen_index
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, Context


def _select_device(program: Program, context: Context | None) -> tuple[str, list[edits.Edit]]:
    """The call that gives a rank its own GPU, and the edit that puts it before the rank's first use of CUDA."""
    by_launcher = "LOCAL_RANK" in program.process.environment
    index = (
        'int(os.environ["LOCAL_RANK"])' if by_launcher else "torch.distributed.get_rank() % torch.cuda.device_count()"
    )
    line = f"torch.cuda.set_device({index})"
    frame = context and program.user_frame(context.stack)
    statement = frame and syntax.statement_at(program, frame)
    joined_first = bool(program.joined and context and program.joined.time < context.time)
    if not statement or isinstance(statement.node, ast.If) or not (by_launcher or joined_first):
        return line, []
    modules = ("os", "torch") if by_launcher else ("torch",)
    imports = [edit for module in modules for edit in edits.ensure_import(statement, module)]
    return line, [*imports, edits.insert_before(statement, line)]


def ranks_share_gpu(evidence: Evidence) -> Iterator[Finding]:
    boards = evidence.hardware.boards
    sharing = {board: [p for p in board.workers if p.world > 1] for board in boards}
    crowded = [
        board for board in boards if len(sharing[board]) > 1 and len(evidence.hardware.used(sharing[board][-1])) == 1
    ]
    empty = [board for board in boards if board.free and board.host in {each.host for each in crowded}]
    if not empty:
        return
    board = next(each for each in crowded if each.host == empty[0].host)
    program = sharing[board][-1]
    context, fixed = board.context_of(program), chosen_index(program)
    location = program.locate(context.stack if context else NONE)
    line, changes = _select_device(program, context)
    if fixed:
        why = f"The script names a device that comes out the same in every rank, at {quote_line(program, fixed)}."
        fix = f'Use each rank\'s own GPU in place of that one: after `{line}`, plain `"cuda"` means it.'
    else:
        why = '`.cuda()` and `"cuda"` mean the current device, which is cuda:0 in every process until it is set.'
        fix = f"In each rank, call `{line}` before anything touches CUDA."
    yield Finding(
        id="ranks-share-gpu",
        severity="critical",
        devices=ids(empty),
        title=f"{words.sentence(ranks_named(sharing[board]))} compute on {board.title}, while {titles(empty)} "
        f"{words.agreeing(len(empty), 'stays', 'stay')} empty.",
        evidence=[f"Rank {program.rank} first used {board.title}{at(location)}.", why, *what_was_seen(evidence, empty)],
        fix=fix,
        location=location or next((program.locate(wrapper.stack) for wrapper in program.wrappers.values()), None),
        diff=None if fixed else edits.diff(changes),
        explains_crash=crashed_with(evidence, "Duplicate GPU", "out of memory"),
    )


def stray_context(evidence: Evidence) -> Iterator[Finding]:
    strays = [
        (program, board, context)
        for program in evidence.job.ranks.values()
        if (used := evidence.hardware.used(program))
        for board in evidence.hardware.visible(program).values()
        if board not in used and (context := board.context_of(program))
    ]
    if not strays:
        return
    program, board, context = strays[0]
    frame, boards = program.user_frame(context.stack), list(dict.fromkeys(each[1] for each in strays))
    guests = [each[0] for each in strays]
    line, changes = _select_device(program, context)
    text = program.line_of(frame) if frame else ""
    if "load(" in text:
        fix, changes = 'Load with `map_location="cpu"`: a checkpoint goes back to the GPU that it was saved from.', []
    else:
        fix = f"Call `{line}` before that line, and name no fixed GPU in it."
    own = titles(evidence.hardware.used(program))
    place = f" at {quote_line(program, frame)}" if frame else ""
    who = f"{words.sentence(ranks_named(guests))} {words.agreeing(len(set(guests)), 'holds', 'hold')}"
    yield Finding(
        id="stray-context",
        severity="warning",
        devices=ids(boards),
        title=f"{who} a CUDA context on {titles(boards)} without computing there.",
        evidence=[f"Rank {program.rank} trains on {own}, but touched {board.title}{place}.", _cost(board, program)],
        fix=fix,
        location=program.location_of(frame),
        diff=None if "cuda:" in text or "cuda(0" in text else edits.diff(changes),
    )


def _cost(board: Board, guest: Program) -> str:
    tenants = (tenant for _, listed in board.tenancies[-3:] for tenant in listed if tenant.pid == guest.process.pid)
    if held := max((tenant.memory or 0 for tenant in tenants), default=0):
        return f"It holds {words.size(held)} there."
    return "A context takes several hundred MiB for as long as its process lives."


def single_rank(evidence: Evidence, program: Program) -> Iterator[Finding]:
    framework, used, free = framework_of(program), evidence.hardware.used(program), free_boards(evidence, program)
    if program.world > 1 or len(used) != 1 or not free or not (program.joined or framework == "accelerate"):
        return
    settings = settings_call(program)
    location = syntax.place(settings) or (program.joined and program.locate(program.joined.stack)) or None
    what = "The process group has" if program.joined else "Accelerate runs with"
    yield Finding(
        id="single-rank",
        severity="warning",
        devices=ids(free),
        title=f"{what} a world size of 1, so only {used[0].title} works and {titles(free)} "
        f"{words.agreeing(len(free), 'is', 'are')} free.",
        evidence=[
            "Distributed training takes one process for each GPU, and one was started.",
            *what_was_seen(evidence, free, program),
        ],
        fix=how_to_use_gpus(program, len(free) + 1),
        location=location,
    )
