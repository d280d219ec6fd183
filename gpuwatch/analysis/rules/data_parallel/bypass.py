"""The script builds a DataParallel, but runs the wrapped module without it."""

import ast
from dataclasses import dataclass
from typing import Literal

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.gpus.gpu import Gpu, titles
from gpuwatch.analysis.rules import Call, Family, Finding, Findings, MeasuredRun, Process, UnusedGpuRule, thresholds
from gpuwatch.analysis.rules.helpers import count_of, data_parallels, gpus_at, ids, what_was_seen, without_work, work_of
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.wrapper_entry import Entry, call_the_wrapper, entry_into, wrapper_name
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, Frame, Wrapper

_RETURNS_SELF = ("train", "eval", "cuda", "to", "half", "float", "double", "requires_grad_")
_ONLY_FORWARD = "DataParallel splits a batch only inside its own `forward()`"


@dataclass
class Bypass:
    process: Process
    wrapper: Wrapper
    outside: list[Call]
    share: float  # of the wrapped module's work

    @property
    def use(self) -> str:
        if self.wrapper.calls:
            return "bypassed"
        own = self.process.modules.get(self.wrapper.module)
        dropped = all(call.site.dropped for call in self.outside)
        return "discarded" if dropped else "unused" if own and own.parent != NONE else "bypassed"

    @property
    def construction(self) -> syntax.SourceNode | None:
        return syntax.call_at(self.process, self.wrapper.stack, "DataParallel")

    @property
    def built_at(self) -> Location | None:
        return self.process.stacks.locate(self.wrapper.stack) or syntax.place(self.construction)

    @property
    def kind(self) -> str:
        return self.process.modules.kind(self.wrapper.inner)

    @property
    def entries(self) -> list[Entry]:
        """In the order in which they first ran."""
        by_stack: dict[int, float] = {}
        for call in self.outside:
            by_stack[call.site.stack] = by_stack.get(call.site.stack, 0) + call.work
        entries: dict[object, Entry] = {}
        for stack, work in by_stack.items():
            entry = entry_into(self.process, stack, self.wrapper)
            entries.setdefault((entry.frame and entry.frame.place, entry.method), entry).work += work
        total = sum(entry.work for entry in entries.values())
        return [entry for entry in entries.values() if entry.work >= total / 100]


def _bypasses(process: Process, use: Literal["bypassed", "discarded", "unused"]) -> list[Bypass]:
    bypasses = [bypass for wrapper in data_parallels(process) if (bypass := _bypass(process, wrapper))]
    if work_of(call for bypass in bypasses for call in bypass.outside) < thresholds.SOME_WORK * work_of(process.calls):
        return []
    return sorted((each for each in bypasses if each.use == use), key=lambda each: -work_of(each.outside))


def _bypass(process: Process, wrapper: Wrapper) -> Bypass | None:
    outside = [call for call in process.calls if call.site.bypassed == wrapper.id and call.site.device >= 0]
    inside = [call for call in process.calls if call.site.wrapper == wrapper.id]
    if len(wrapper.device_ids) < 2 or not work_of(outside):
        return None
    built = process.stacks.user_frame(wrapper.stack)
    # A script may build a wrapper only to get a checkpoint's "module." keys.
    if built and not wrapper.calls and "state_dict(" in process.code.line_of(built):
        return None
    total = work_of(outside) + work_of(inside)
    # A brief evaluation is harmless. Part of every training step is not, even a small part.
    training = [call for call in outside if call.site.grad]
    wrapper_calls = max((call.count for call in inside), default=0)
    every_step = (
        any(call.count >= wrapper_calls / 2 for call in training) and work_of(training) >= thresholds.SOME_WORK * total
    )
    share = work_of(outside) / total
    return Bypass(process, wrapper, outside, share) if every_step or share > thresholds.MOST_WORK else None


def _used_and_idle_gpus(run: MeasuredRun, bypasses: list[Bypass]) -> tuple[list[Gpu], list[Gpu]]:
    """The GPUs that did the work, and those that the wrappers would have added."""
    process = bypasses[0].process
    used = {call.site.device for bypass in bypasses for call in bypass.outside}
    wanted = {index for bypass in bypasses for index in bypass.wrapper.device_ids}
    return gpus_at(run, process, sorted(used)), gpus_at(run, process, sorted(wanted - used))


def _quote(process: Process, entry: Entry) -> str:
    if entry.frame is None:
        return "a library"
    call = entry.frame.code or process.code.line_of(entry.frame)
    return f"{process.code.location_of(entry.frame)} calls {words.code(call)}"


def _modules(bypasses: list[Bypass]) -> list[str]:
    return [bypass.process.modules.path(bypass.wrapper.inner) for bypass in bypasses]


@UnusedGpuRule("wrapper-bypassed", Family.DATA_PARALLEL)
def wrapper_bypassed(run: MeasuredRun, process: Process) -> Findings:
    """Cause: the wrapped module runs outside its DataParallel, as in `model.module.encode(x)`, or through an alias.
    Proof: more than half of the module's work, or a tenth of it in every training step, ran outside the wrapper. Saving
    through `.module`, or a brief evaluation, is not reported.
    Fix: do the work in `forward()` and call the wrapper. (diff)
    """
    if not (bypasses := _bypasses(process, "bypassed")):
        return
    first = bypasses[0]
    used, idle = _used_and_idle_gpus(run, bypasses)
    entries = first.entries
    main = next(entry for entry in entries if entry.work >= max(each.work for each in entries) / 4)
    model = wrapper_name(process, first.wrapper, main)
    facts = []
    for bypass in bypasses:
        calls = bypass.wrapper.calls
        use = f"was called {words.times(calls)}, but" if calls else "was never called:"
        how_much = f"about {words.percent(bypass.share)} of the module's work" if calls else "all of the module's work"
        built = f", built at {bypass.built_at}," if bypass.built_at else ""
        observed = words.count(count_of(bypass.outside), "observed call")
        facts.append(f"The wrapper around `{bypass.kind}`{built} {use} {how_much} ({observed}) ran outside it.")
    others = [entry for bypass in bypasses for entry in bypass.entries if entry.frame != main.frame]
    if others:
        facts.append(f"The same happens where {words.listing(_quote(process, entry) for entry in others)}.")
    facts.append(f"{_ONLY_FORWARD}. `.module` is the original model, so whatever is called on it stays on one GPU.")

    in_training = any(call.site.grad for call in first.outside)
    methods = list(dict.fromkeys(entry.method for entry in entries if entry.method not in ("", "forward")))
    changes = [edit for bypass in bypasses for entry in bypass.entries for edit in call_the_wrapper(process, entry)]
    if methods and main.in_library and main.method != "forward":
        fix = (
            f"`{main.method}()` is a library's method, and DataParallel cannot split it. "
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
    yield Finding(
        severity="critical" if first.share > thresholds.MOST_WORK and in_training else "warning",
        devices=ids(idle),
        title=f"DataParallel was bypassed: {_quote(process, main)}, which runs on {titles(used)} alone.",
        evidence=[facts[0], *what_was_seen(run, without_work(idle), process), *facts[1:]],
        fix=fix,
        measurements={"share_outside_wrapper": first.share, "wrapper_calls": first.wrapper.calls},
        location=process.code.location_of(main.frame),
        diff=None if methods else edits.diff(changes),
        modules=_modules(bypasses),
    )


@UnusedGpuRule("wrapper-discarded", Family.DATA_PARALLEL)
def wrapper_discarded(run: MeasuredRun, process: Process) -> Findings:
    """Cause: the result of `nn.DataParallel(model)` was not kept.
    Proof: the wrapper was never called, and no longer existed when its module ran.
    Fix: assign the result. (diff)
    """
    if not (bypasses := _bypasses(process, "discarded")):
        return
    bypasses = sorted(bypasses, key=lambda bypass: bypass.wrapper.id)
    first = bypasses[0]
    used, idle = _used_and_idle_gpus(run, bypasses)
    names = [_wrapped_name(bypass.construction) for bypass in bypasses]
    facts = [
        f"The wrapper around `{name or bypass.kind}`{at(bypass.built_at, ' from ')} was gone, without a single call, "
        f"by the time {_quote(process, bypass.entries[0])}."
        for bypass, name in zip(bypasses, names, strict=True)
    ]
    facts += what_was_seen(run, without_work(idle), process)
    facts.append(
        "Unlike `.cuda()`, `nn.DataParallel(module)` does not change the module. It returns a new one to call."
    )
    changes = [edit for bypass in bypasses if (edit := _keep_the_wrapper(bypass))]
    yield Finding(
        severity="critical",
        devices=ids(idle),
        title=f"The DataParallel built{at(first.built_at)} is thrown away, so `{names[0] or first.kind}` runs on "
        f"{titles(used)} alone.",
        evidence=facts,
        fix=_how_to_keep(first),
        measurements={"calls_outside_wrapper": count_of(first.outside)},
        location=first.built_at or process.code.location_of(first.entries[0].frame),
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
            f"A function cannot change its caller's variable. Use `return nn.DataParallel({name})`, "
            "then keep the result in the caller and call it."
        )
    return f"Keep the result and call it: `{name} = nn.DataParallel({name})`. Do it once, before the training loop."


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


def _shares_scope(statement: syntax.SourceNode, frame: Frame) -> bool:
    function = statement.enclosing(ast.FunctionDef)
    return function is None or (
        frame.file == function.file and function.node.lineno <= frame.line <= function.node.end_lineno
    )


def _without_moves(node: ast.AST | None) -> ast.AST | None:
    """Finds `encoder` in `encoder.train().cuda()`, since these methods return the module itself."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _RETURNS_SELF:
        node = node.func.value
    return node


def _wrapped_name(construction: syntax.SourceNode | None) -> str | None:
    node = _without_moves(next(iter(construction.node.args), None)) if construction else None
    return ast.unparse(node) if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)) else None


@UnusedGpuRule("wrapper-unused", Family.DATA_PARALLEL)
def wrapper_unused(run: MeasuredRun, process: Process) -> Findings:
    """Cause: a model holds a DataParallel as a child, and calls that child's layers directly.
    Proof: the wrapper was never called while its layers ran.
    Fix: call the child, or wrap the whole model.
    """
    if not (bypasses := _bypasses(process, "unused")):
        return
    first = bypasses[0]
    used, idle = _used_and_idle_gpus(run, bypasses)
    own = process.modules[first.wrapper.module]
    holder, attribute = process.modules.kind(own.parent), f"`self.{own.name}`"
    layers = [call.site.module for call in first.outside if call.work]
    facts = [
        f"{attribute}{at(first.built_at, ' from ')} was never called, while the layers inside it "
        f"({words.listing(f'`{process.modules.label(layer)}`' for layer in layers)}) were called directly, "
        f"{words.count(count_of(call for call in first.outside if call.work), 'time')} as observed.",
        *what_was_seen(run, without_work(idle), process),
        *(f"`{process.modules.label(other.wrapper.module)}` is never called either." for other in bypasses[1:]),
        f"Holding a wrapper does nothing for the layers in it: {_ONLY_FORWARD}.",
    ]
    yield Finding(
        severity="critical",
        devices=ids(idle),
        title=f"`{holder}` holds a DataParallel as {attribute} but never calls it, so its layers run on "
        f"{titles(used)} alone.",
        evidence=facts,
        fix=f"In `{holder}.forward()`, call `self.{own.name}(...)` in place of its layers. Or drop {attribute} and "
        f"wrap the whole model: `model = nn.DataParallel({holder}(...))`.",
        measurements={"calls_outside_wrapper": count_of(first.outside)},
        location=first.built_at or process.code.location_of(first.entries[0].frame),
        modules=[process.modules.path(module) for module in (own.id, *dict.fromkeys(layers))][:20],
    )
