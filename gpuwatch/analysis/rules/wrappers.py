"""A DataParallel exists, and its module does the work outside it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.program import Call, Program
from gpuwatch.analysis.rules.common import (
    boards_at,
    count_of,
    data_parallels,
    ids,
    what_was_seen,
    without_work,
    work_of,
)
from gpuwatch.analysis.rules.entries import Entry, call_the_wrapper, entry_into, wrapper_name
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, Frame, Wrapper

_MINOR_WORK, _MOST_WORK = 0.1, 0.5
_RETURNS_SELF = ("train", "eval", "cuda", "to", "half", "float", "double", "requires_grad_")
_ONLY_FORWARD = "DataParallel splits a batch only inside its own `forward()`"


@dataclass
class Bypass:
    program: Program
    wrapper: Wrapper
    bare: list[Call]
    share: float  # of the wrapped module's work

    @property
    def construction(self) -> syntax.Piece | None:
        return syntax.call_at(self.program, self.wrapper.stack, "DataParallel")

    @property
    def built_at(self) -> Location | None:
        return self.program.locate(self.wrapper.stack) or syntax.place(self.construction)

    @property
    def kind(self) -> str:
        return self.program.kind(self.wrapper.inner)

    @property
    def entries(self) -> list[Entry]:
        """In the order in which they first ran."""
        by_stack: dict[int, float] = {}
        for call in self.bare:
            by_stack[call.site.stack] = by_stack.get(call.site.stack, 0) + call.work
        entries: dict[object, Entry] = {}
        for stack, work in by_stack.items():
            entry = entry_into(self.program, stack, self.wrapper)
            entries.setdefault((entry.frame and entry.frame.place, entry.method), entry).work += work
        total = sum(entry.work for entry in entries.values())
        return [entry for entry in entries.values() if entry.work >= total / 100]


def misused_wrappers(evidence: Evidence, program: Program) -> Iterator[Finding]:
    bypasses = [bypass for wrapper in data_parallels(program) if (bypass := _bypass(program, wrapper))]
    if work_of(call for bypass in bypasses for call in bypass.bare) < _MINOR_WORK * work_of(program.calls):
        return
    by_rule: dict[object, list[Bypass]] = {}
    for bypass in sorted(bypasses, key=lambda each: -work_of(each.bare)):
        wrapper = bypass.wrapper
        is_child = wrapper.module in program.modules and program.modules[wrapper.module].parent != NONE
        dropped = all(call.site.dropped for call in bypass.bare)
        rule = _bypassed if wrapper.calls else _discarded if dropped else _unused if is_child else _bypassed
        by_rule.setdefault(rule, []).append(bypass)
    for describe in (_discarded, _unused, _bypassed):
        if describe in by_rule:
            yield describe(evidence, by_rule[describe])


def _bypass(program: Program, wrapper: Wrapper) -> Bypass | None:
    bare = [call for call in program.calls if call.site.bypassed == wrapper.id and call.site.device >= 0]
    inside = [call for call in program.calls if call.site.wrapper == wrapper.id]
    if len(wrapper.device_ids) < 2 or not work_of(bare):
        return None
    built = program.user_frame(wrapper.stack)
    # One may be built only to get a checkpoint's "module." keys.
    if built and not wrapper.calls and "state_dict(" in program.line_of(built):
        return None
    total = work_of(bare) + work_of(inside)
    # A brief evaluation is harmless. Part of every training step is not, even a small part.
    training = [call for call in bare if call.site.grad]
    wrapper_calls = max((call.count for call in inside), default=0)
    every_step = any(call.count >= wrapper_calls / 2 for call in training) and work_of(training) >= _MINOR_WORK * total
    share = work_of(bare) / total
    return Bypass(program, wrapper, bare, share) if every_step or share > _MOST_WORK else None


def _idle(evidence: Evidence, bypasses: list[Bypass]) -> tuple[list[Board], list[Board]]:
    """The GPUs that did the work, and those that the wrappers would have added."""
    program = bypasses[0].program
    used = {call.site.device for bypass in bypasses for call in bypass.bare}
    wanted = {index for bypass in bypasses for index in bypass.wrapper.device_ids}
    return boards_at(evidence, program, sorted(used)), boards_at(evidence, program, sorted(wanted - used))


def _quote(program: Program, entry: Entry) -> str:
    if entry.frame is None:
        return "a library"
    return f"{program.location_of(entry.frame)} calls {words.code(entry.frame.code or program.line_of(entry.frame))}"


def _modules(bypasses: list[Bypass]) -> list[str]:
    return [bypass.program.path(bypass.wrapper.inner) for bypass in bypasses]


def _bypassed(evidence: Evidence, bypasses: list[Bypass]) -> Finding:
    first, program = bypasses[0], bypasses[0].program
    used, idle = _idle(evidence, bypasses)
    entries = first.entries
    main = next(entry for entry in entries if entry.work >= max(each.work for each in entries) / 4)
    model = wrapper_name(program, first.wrapper, main)
    facts = []
    for bypass in bypasses:
        calls = bypass.wrapper.calls
        use = f"was called {words.times(calls)}, but" if calls else "was never called:"
        how_much = f"about {words.percent(bypass.share)} of the module's work" if calls else "all of the module's work"
        built = f", built at {bypass.built_at}," if bypass.built_at else ""
        observed = words.count(count_of(bypass.bare), "observed call")
        facts.append(f"The wrapper around `{bypass.kind}`{built} {use} {how_much} ({observed}) ran outside it.")
    others = [entry for bypass in bypasses for entry in bypass.entries if entry.frame != main.frame]
    if others:
        facts.append(f"The same happens where {words.listing(_quote(program, entry) for entry in others)}.")
    facts.append(f"{_ONLY_FORWARD}. `.module` is the original model, so whatever is called on it stays on one GPU.")

    methods = list(dict.fromkeys(entry.method for entry in entries if entry.method not in ("", "forward")))
    changes = [edit for bypass in bypasses for entry in bypass.entries for edit in call_the_wrapper(program, entry)]
    if methods and main.in_library and main.method != "forward":
        fix = (
            f"`{main.method}()` is a library's, and DataParallel cannot split it. "
            f"Start one process for each GPU, each with its own `{first.kind}` and its own share of the inputs."
        )
    elif methods:
        named = words.listing(f"`{method}()`" for method in methods)
        fix = (
            f"Call {named} from `{first.kind}.forward()`, return what you need from there, and call `{model}(...)`. "
            f"If you need {words.agreeing(len(methods), 'it', 'them')} separately, let forward choose: "
            "with `def forward(self, *args, method): return getattr(self, method)(*args)`, "
            f'write `{model}(x, method="{methods[0]}")`.'
        )
    else:
        fix = f"Call the wrapper itself, `{model}(...)`, and not the module inside it or that module's layers."
    return Finding(
        id="wrapper-bypassed",
        severity="critical" if first.share > _MOST_WORK and any(call.site.grad for call in first.bare) else "warning",
        devices=ids(idle),
        title=f"DataParallel was bypassed: {_quote(program, main)}, which runs on {titles(used)} alone.",
        evidence=[facts[0], *what_was_seen(evidence, without_work(idle), program), *facts[1:]],
        fix=fix,
        location=program.location_of(main.frame),
        diff=None if methods else edits.diff(changes),
        modules=_modules(bypasses),
    )


def _discarded(evidence: Evidence, bypasses: list[Bypass]) -> Finding:
    bypasses = sorted(bypasses, key=lambda bypass: bypass.wrapper.id)
    first, program = bypasses[0], bypasses[0].program
    used, idle = _idle(evidence, bypasses)
    names = [_wrapped_name(bypass.construction) for bypass in bypasses]
    facts = [
        f"The wrapper around `{name or bypass.kind}`{at(bypass.built_at, ' from ')} was gone, without a single call, "
        f"by the time {_quote(program, bypass.entries[0])}."
        for bypass, name in zip(bypasses, names, strict=True)
    ]
    facts += what_was_seen(evidence, without_work(idle), program)
    facts.append(
        "Unlike `.cuda()`, `nn.DataParallel(module)` does not change the module. It returns a new one to call."
    )
    changes = [edit for bypass in bypasses if (edit := _keep_the_wrapper(bypass))]
    return Finding(
        id="wrapper-discarded",
        severity="critical",
        devices=ids(idle),
        title=f"The DataParallel built{at(first.built_at)} is thrown away, so `{names[0] or first.kind}` runs bare "
        f"on {titles(used)} alone.",
        evidence=facts,
        fix=_how_to_keep(first),
        location=first.built_at or program.location_of(first.entries[0].frame),
        diff=edits.diff(changes) if len(changes) == len(bypasses) else None,
        modules=_modules(bypasses),
    )


def _how_to_keep(bypass: Bypass) -> str:
    name, entry = _wrapped_name(bypass.construction) or "model", bypass.entries[0]
    statement = bypass.construction.enclosing(ast.stmt) if bypass.construction else None
    loop = statement.enclosing(ast.For) if statement else None
    if loop and ast.unparse(loop.node.target) == name:
        return (
            f"Assigning to the loop variable `{name}` changes nothing outside the loop. Assign each wrapper to the "
            "name that you call."
        )
    if statement and entry.frame and not _shares_scope(statement, entry.frame) and not name.startswith("self."):
        return (
            f"A function cannot rebind its caller's variable. Have it return it: `return nn.DataParallel({name})`, "
            "and keep and call what it returns."
        )
    return (
        f"Keep the result and call it: `{name} = nn.DataParallel({name})`. Once, before the training loop, is enough."
    )


def _keep_the_wrapper(bypass: Bypass) -> edits.Edit | None:
    name, frame = _wrapped_name(bypass.construction), bypass.entries[0].frame
    statement = bypass.construction.enclosing(ast.stmt) if bypass.construction else None
    if not name or not frame or not statement or not isinstance(statement.node, ast.Expr):
        return None
    loop = statement.enclosing(ast.For)
    is_the_wrapper = bypass.construction and _without_moves(statement.node.value) is bypass.construction.node
    reaches_the_call = name.startswith("self.") or _shares_scope(statement, frame)
    is_loop_variable = loop and ast.unparse(loop.node.target) == name
    return (
        edits.prepend(statement, f"{name} = ") if is_the_wrapper and reaches_the_call and not is_loop_variable else None
    )


def _shares_scope(statement: syntax.Piece, frame: Frame) -> bool:
    function = statement.enclosing(ast.FunctionDef)
    return function is None or (
        frame.file == function.file and function.node.lineno <= frame.line <= function.node.end_lineno
    )


def _without_moves(node: ast.AST | None) -> ast.AST | None:
    """`encoder`, in `encoder.train().cuda()`: these methods return the module itself."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _RETURNS_SELF:
        node = node.func.value
    return node


def _wrapped_name(construction: syntax.Piece | None) -> str | None:
    node = _without_moves(next(iter(construction.node.args), None)) if construction else None
    return ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) else None


def _unused(evidence: Evidence, bypasses: list[Bypass]) -> Finding:
    first, program = bypasses[0], bypasses[0].program
    used, idle = _idle(evidence, bypasses)
    own = program.modules[first.wrapper.module]
    holder, attribute = program.kind(own.parent), f"`self.{own.name}`"
    layers = [call.site.module for call in first.bare if call.work]
    facts = [
        (
            f"{attribute}{at(first.built_at, ' from ')} was never called, while the layers inside it "
            f"({words.listing(f'`{program.label(layer)}`' for layer in layers)}) were called directly, "
            f"{words.count(count_of(call for call in first.bare if call.work), 'time')} as observed."
        ),
        *what_was_seen(evidence, without_work(idle), program),
        *(f"`{program.label(other.wrapper.module)}` is never called either." for other in bypasses[1:]),
        f"Holding a wrapper does nothing for the layers in it: {_ONLY_FORWARD}.",
    ]
    return Finding(
        id="wrapper-unused",
        severity="critical",
        devices=ids(idle),
        title=f"`{holder}` holds a DataParallel as {attribute} but never calls it, so its layers run on "
        f"{titles(used)} alone.",
        evidence=facts,
        fix=f"In `{holder}.forward()`, call `self.{own.name}(...)` in place of its layers. Or drop {attribute} and "
        f"wrap the whole model: `model = nn.DataParallel({holder}(...))`.",
        location=first.built_at or program.location_of(first.entries[0].frame),
        modules=[program.path(module) for module in (own.id, *dict.fromkeys(layers))][:20],
    )
