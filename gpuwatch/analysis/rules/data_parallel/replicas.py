"""A replica uses something that DataParallel did not copy to its GPU."""

import ast
import re
from typing import NamedTuple

from gpuwatch.analysis import words
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, Rule
from gpuwatch.analysis.rules.helpers import crashed_with, data_parallels, device_name, gpus_at, ids
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, UncopiedObject

_WHAT_IS_COPIED = "For each GPU, DataParallel copies only what is registered: parameters, buffers and submodules"
_CONTAINERS = {"list": "ModuleList", "dict": "ModuleDict"}
_HOLDERS = {
    "attribute": "a plain attribute",
    "list": "held in a plain list",
    "dict": "held in a plain dict",
    "helper object": "held by a helper object that is no registered module",
    "autograd.Function": "held by an autograd.Function",
    "bound method": "a bound method of the original module",
    "closure": "held by a closure",
    "class attribute": "a class attribute",
    "global": "a global",
}


class _Explanation(NamedTuple):
    title: str
    facts: list[str]
    fix: str
    changes: list[edits.Edit]


@Rule("replica-uses-original", Family.DATA_PARALLEL, each_process=True, explains_unused_gpus=True)
def replica_uses_original(run: MeasuredRun, process: Process) -> Findings:
    """Cause: a plain list, a bound method, a closure or `torch.compile` leads each replica back to the original module.
    Proof: an original ran in a replica's thread, with weights on another GPU; or a compiled one crashed there.
    Fix: reach the layer by its registered name, or use an `nn.ModuleList`. (diff)
    """
    originals = [each for each in _uncopied_objects(process) if each.kind == "original"]
    if compiled := _compiled_inside(run, process, bool(originals)):
        yield compiled
    elif originals:
        yield _finding(run, process, originals, _wrapped_twice(process) or _original(process, originals[0]))


@Rule(
    "unregistered-tensor",
    Family.DATA_PARALLEL,
    each_process=True,
    explains_unused_gpus=True,
    gives_way_to=("replica-uses-original",),
)
def unregistered_tensor(run: MeasuredRun, process: Process) -> Findings:
    """Cause: a replica uses a tensor or layer that DataParallel does not copy: a plain attribute, or one in a
    container, a helper object, an `autograd.Function` or a global.
    Proof: a replica failed on a device mismatch, and the failing code reaches that tensor. The finding gives the path.
    Fix: `register_buffer`, or an `nn.ModuleList`. (diff)
    """
    if found := _uncopied_objects(process):
        yield _finding(run, process, found, _wrapped_twice(process) or _unregistered(process, found[0], found[1:]))


def _uncopied_objects(process: Process) -> list[UncopiedObject]:
    """A script may catch the error and go on. It was an error all the same."""
    return sorted(process.facts.all(UncopiedObject), key=lambda each: not each.crashed)


def _finding(run: MeasuredRun, process: Process, found: list[UncopiedObject], said: _Explanation) -> Finding:
    item = found[0]
    return Finding(
        measurements={"uncopied_objects": len(found)},
        severity="critical",
        devices=ids(gpus_at(run, process, sorted({each.replica_device for each in found}))),
        title=said.title,
        evidence=said.facts,
        fix=said.fix,
        location=process.stacks.locate(item.stack)
        or process.stacks.locate(process.raised.stack if process.raised else NONE),
        diff=edits.diff(said.changes),
        modules=[process.modules.path(item.owner)],
        explains_crash=item.crashed and crashed_with(run, "in replica"),
    )


def _compiled_inside(run: MeasuredRun, process: Process, met_original: bool) -> Finding | None:
    """A compiled module passes every assignment on to its original, so copying it ties that into a loop."""
    raised = process.raised if run.job.crashed is process else None
    if not raised or not crashed_with(run, "in replica") or not (met_original or raised.kind == "RecursionError"):
        return None
    for wrapper in (each for each in data_parallels(process) if each.calls):
        if any(process.modules.kind(module) == "OptimizedModule" for module in process.modules.subtree(wrapper.inner)):
            return Finding(
                severity="critical",
                devices=ids(gpus_at(run, process, wrapper.device_ids[1:])),
                title="DataParallel cannot copy a module from `torch.compile`: every replica runs the original.",
                evidence=[
                    f"The wrapper{at(process.stacks.locate(wrapper.stack), ' built at ')} holds a compiled module, "
                    "whose `forward` and attributes stay bound to the module that was compiled."
                ],
                fix="Wrap first and compile after: `torch.compile(nn.DataParallel(model))`. "
                "Or use `DistributedDataParallel`, which copies nothing.",
                location=process.stacks.locate(wrapper.stack) or process.stacks.locate(raised.stack),
                modules=[process.modules.path(wrapper.inner)],
                explains_crash=True,
            )
    return None


def _wrapped_twice(process: Process) -> _Explanation | None:
    wrappers = data_parallels(process)
    for outer in (each for each in wrappers if each.calls):
        inside = set(process.modules.subtree(outer.inner))
        if inner := next((each for each in wrappers if each.module in inside), None):
            inner_at, outer_at = (at(process.stacks.locate(each.stack)) for each in (inner, outer))
            facts = [
                f"The inner one was built{inner_at}, and the outer{outer_at}.",
                "A replica's weights are plain tensors and not parameters, so the inner wrapper cannot copy them.",
            ]
            return _Explanation(
                "The model is wrapped in DataParallel twice.", facts, "Keep only the outer wrapper.", []
            )
    return None


def _expression(item: UncopiedObject) -> str:
    is_variable = item.via == "global" or (item.via == "closure" and item.kind == "tensor")
    return item.path if is_variable else f"self.{item.path}"


def _attribute(item: UncopiedObject) -> str:
    return re.split(r"\W", item.path)[0]


def _assignment(process: Process, item: UncopiedObject) -> syntax.SourceNode | None:
    return syntax.assignment_to(process, process.modules.kind(item.owner), _attribute(item)) if item.path else None


def _consequence(process: Process, item: UncopiedObject) -> str:
    replica, other = f"the replica on cuda:{item.replica_device}", device_name(item.device)
    where = at(process.stacks.locate(item.stack))
    if item.crashed:
        return f"So {replica} met a tensor on {other}{where}, and failed."
    return f"So {replica} sent its share of the work to {other}{where}."


def _held_how(process: Process, item: UncopiedObject) -> str:
    assigned = syntax.place(_assignment(process, item))
    return _HOLDERS.get(item.via, "outside the module tree") + at(assigned, ", set at ")


def _as_module_container(process: Process, item: UncopiedObject) -> list[edits.Edit]:
    assignment, container = _assignment(process, item), _CONTAINERS.get(item.via)
    value = assignment and assignment.at(assignment.node.value)
    if not value or not container or not re.fullmatch(r"\w+\[[^]]*\]", item.path):
        return []
    # A ModuleList takes only modules, and a ModuleDict only names as keys.
    plain_items = not any(
        isinstance(node, ast.Lambda) or syntax.callee(node) == "partial" for node in ast.walk(value.node)
    )
    if not plain_items or (item.via == "dict" and "['" not in item.path):
        return []
    return [edits.replace(value, f"torch.nn.{container}({value.text})"), *edits.ensure_import(value, "torch")]


def _original(process: Process, item: UncopiedObject) -> _Explanation:
    owner, target, device = (
        process.modules.kind(item.owner),
        process.modules.label(item.target),
        device_name(item.device),
    )
    alias = f"`{_expression(item)}`" if item.path else "a reference that is not registered"
    holder = f"`self.{_attribute(item)}`"
    facts = [
        f"{alias} in `{owner}` is {_held_how(process, item)}, "
        f"and leads to the original `{target}` ({process.modules.kind(item.target)}) on {device}.",
        f"{_WHAT_IS_COPIED}. Every other attribute is shared as it is, so it still points at the originals.",
        _consequence(process, item),
    ]
    if container := _CONTAINERS.get(item.via):
        fix = f"Make {holder} an `nn.{container}`, or reach the layers by their registered names in forward()."
    elif item.via == "bound method":
        fix = f"Do not store a bound method in {holder}. Store its name, or choose between the methods in forward()."
    else:
        fix = f"In forward(), reach `{target}` through `self`, as a registered submodule, and not through {alias}."
    title = f"Every replica runs the original `{target}` on {device}, because it gets there through {alias}."
    return _Explanation(title, facts, fix, _as_module_container(process, item))


def _held_by_nothing(process: Process, item: UncopiedObject) -> _Explanation:
    frame = process.stacks.user_frame(item.stack)
    user_class = syntax.class_at(process, frame) if frame else None
    user = user_class.node.name if user_class else process.modules.kind(item.owner)
    return _Explanation(
        f"`{user}` uses a {item.kind} that stays on {device_name(item.device)}, whichever GPU its replica runs on.",
        [f"None of the module's attributes holds it. {_WHAT_IS_COPIED}.", _consequence(process, item)],
        "In forward(), use the input's device (`device=x.device`, `.to(x.device)`), "
        "never a stored or fixed one such as `self.device`. "
        "Pass inputs as tensors, tuples, lists or dicts: other objects, dataclasses among them, are not split.",
        [],
    )


def _unregistered(process: Process, item: UncopiedObject, others: list[UncopiedObject]) -> _Explanation:
    if not item.path:
        return _held_by_nothing(process, item)
    owner, device, expression = (
        process.modules.kind(item.owner),
        device_name(item.device),
        _expression(item),
    )
    thing = process.modules.kind(item.target) if item.kind == "layer" else f"tensor of shape {words.shape(item.shape)}"
    named = f"`{expression}`"
    if expression != item.path and len(process.modules.lineage(item.owner)) > 1:
        named += f" (`{process.modules.label(item.owner)}.{item.path}`)"
    facts = [
        f"{named} is a {thing} on {device}, {_held_how(process, item)}.",
        f"{_WHAT_IS_COPIED}.",
        _consequence(process, item),
    ]
    if siblings := [each for each in others if each.path and _attribute(each) != _attribute(item)]:
        facts.append(f"Not registered either: {words.listing(f'`{_expression(each)}`' for each in siblings)}.")
    effect = f"it stays on {device} when the model is copied to other GPUs"
    title = f"`{expression}` in `{owner}` is not registered, so {effect}."
    return _Explanation(title, facts, *_how_to_register(process, item, siblings))


def _how_to_register(
    process: Process, item: UncopiedObject, siblings: list[UncopiedObject]
) -> tuple[str, list[edits.Edit]]:
    name, assignment = _attribute(item), _assignment(process, item)
    if item.kind == "layer":
        fix = (
            f"Register the layer: assign it to `self`, or make `self.{name}` an `nn.ModuleList` or `nn.ModuleDict`. "
            "Unregistered, it is also missing from `parameters()` and from your checkpoints."
        )
        return fix, _as_module_container(process, item)
    if assignment and "Parameter(" in assignment.text and item.via == "attribute":
        why = "`.cuda()` or `.to()` on a parameter returns a plain tensor."
        return f"{why} Move it inside: `nn.Parameter(tensor.cuda())`.", []
    if item.is_parameter:
        return "Assign the parameter to `self`, or keep several in an `nn.ParameterList`, and use it from there.", []
    buffer = f"{name}_0" if item.via == "list" else re.findall(r"[A-Za-z_]\w*", item.path)[-1]
    fix = (
        f'In `{process.modules.kind(item.owner)}.__init__`, make it a buffer: `self.register_buffer("{buffer}", ...)`.'
    )
    if item.via != "attribute":
        return f"{fix} Then use `self.{buffer}` in forward(), or pass it on from there.", []
    if changes := _as_buffer(process, item):
        changes += [edit for each in siblings for edit in _as_buffer(process, each)]
    return fix, changes


def _as_buffer(process: Process, item: UncopiedObject) -> list[edits.Edit]:
    assignment = _assignment(process, item)
    if assignment is None or item.via != "attribute" or item.kind != "tensor" or "Parameter" in assignment.text:
        return []
    # Not persistent, so that existing checkpoints still load.
    value = assignment.at(assignment.node.value).text
    return [edits.replace(assignment, f'self.register_buffer("{item.path}", {value}, persistent=False)')]
