"""A replica uses something that DataParallel did not copy to its GPU."""

import ast
import re
from typing import NamedTuple

from gpuwatch.analysis import words
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, UnusedGpuRule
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
    "helper object": "held by a helper object that is not a registered module",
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


@UnusedGpuRule("replica-uses-original", Family.DATA_PARALLEL)
def replica_uses_original(run: MeasuredRun, process: Process) -> Findings:
    """Cause: a plain list, a bound method, a closure or `torch.compile` leads each replica back to the original module.
    Proof: a replica's thread ran an original module whose weights are on another GPU, or crashed in a compiled one.
    Fix: reach the layer by its registered name, or use an `nn.ModuleList`. (diff)
    """
    originals = [each for each in _uncopied_objects(process) if each.kind == "original"]
    if compiled := _compiled_inside(run, process, bool(originals)):
        yield compiled
    elif originals:
        yield _finding(run, process, originals, _wrapped_twice(process) or _original(process, originals[0]))


@UnusedGpuRule("unregistered-tensor", Family.DATA_PARALLEL, gives_way_to=("replica-uses-original",))
def unregistered_tensor(run: MeasuredRun, process: Process) -> Findings:
    """Cause: a replica uses a tensor or layer that DataParallel does not copy: a plain attribute, or one in a
    container, a helper object, an `autograd.Function` or a global.
    Proof: a replica failed on a device mismatch, and the failing code reaches that tensor. The finding gives the path.
    Fix: use `register_buffer`, or an `nn.ModuleList`. (diff)
    """
    if found := _uncopied_objects(process):
        yield _finding(run, process, found, _wrapped_twice(process) or _unregistered(process, found[0], found[1:]))


def _uncopied_objects(process: Process) -> list[UncopiedObject]:
    """Includes those whose error the script caught. The ones that crashed it come first."""
    return sorted(process.facts.all(UncopiedObject), key=lambda each: not each.crashed)


def _finding(run: MeasuredRun, process: Process, found: list[UncopiedObject], explanation: _Explanation) -> Finding:
    uncopied = found[0]
    return Finding(
        measurements={"uncopied_objects": len(found)},
        severity="critical",
        devices=ids(gpus_at(run, process, sorted({each.replica_device for each in found}))),
        title=explanation.title,
        evidence=explanation.facts,
        fix=explanation.fix,
        location=process.stacks.locate(uncopied.stack, process.raised.stack if process.raised else NONE),
        diff=edits.diff(explanation.changes),
        modules=[process.modules.path(uncopied.owner)],
        explains_crash=uncopied.crashed and crashed_with(run, "in replica"),
    )


def _compiled_inside(run: MeasuredRun, process: Process, ran_original: bool) -> Finding | None:
    """A compiled module passes every assignment on to its original, so a copy of it ends up referring to itself."""
    raised = process.raised if run.job.crashed is process else None
    if not raised or not crashed_with(run, "in replica") or not (ran_original or raised.kind == "RecursionError"):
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
                location=process.stacks.locate(wrapper.stack, raised.stack),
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


def _expression(uncopied: UncopiedObject) -> str:
    is_variable = uncopied.via == "global" or (uncopied.via == "closure" and uncopied.kind == "tensor")
    return uncopied.path if is_variable else f"self.{uncopied.path}"


def _attribute(uncopied: UncopiedObject) -> str:
    return re.split(r"\W", uncopied.path)[0]


def _assignment(process: Process, uncopied: UncopiedObject) -> syntax.SourceNode | None:
    owner = process.modules.kind(uncopied.owner)
    return syntax.assignment_to(process, owner, _attribute(uncopied)) if uncopied.path else None


def _consequence(process: Process, uncopied: UncopiedObject) -> str:
    replica, other = f"the replica on cuda:{uncopied.replica_device}", device_name(uncopied.device)
    where = at(process.stacks.locate(uncopied.stack))
    if uncopied.crashed:
        return f"So {replica} used a tensor on {other}{where}, and failed."
    return f"So {replica} sent its share of the work to {other}{where}."


def _held_how(process: Process, uncopied: UncopiedObject) -> str:
    assigned = syntax.place(_assignment(process, uncopied))
    return _HOLDERS.get(uncopied.via, "outside the module tree") + at(assigned, ", set at ")


def _as_module_container(process: Process, uncopied: UncopiedObject) -> list[edits.Edit]:
    assignment, container = _assignment(process, uncopied), _CONTAINERS.get(uncopied.via)
    value = assignment and assignment.at(assignment.node.value)
    if not value or not container or not re.fullmatch(r"\w+\[[^]]*\]", uncopied.path):
        return []
    # A ModuleList takes only modules, and a ModuleDict only names as keys.
    plain_items = not any(
        isinstance(node, ast.Lambda) or syntax.callee(node) == "partial" for node in ast.walk(value.node)
    )
    if not plain_items or (uncopied.via == "dict" and "['" not in uncopied.path):
        return []
    return [edits.replace(value, f"torch.nn.{container}({value.text})"), *edits.ensure_import(value, "torch")]


def _original(process: Process, uncopied: UncopiedObject) -> _Explanation:
    owner, target = process.modules.kind(uncopied.owner), process.modules.label(uncopied.target)
    device = device_name(uncopied.device)
    alias = f"`{_expression(uncopied)}`" if uncopied.path else "a reference that is not registered"
    holder = f"`self.{_attribute(uncopied)}`"
    facts = [
        f"{alias} in `{owner}` is {_held_how(process, uncopied)}, "
        f"and leads to the original `{target}` ({process.modules.kind(uncopied.target)}) on {device}.",
        f"{_WHAT_IS_COPIED}. Every other attribute is shared as it is, so it still points at the originals.",
        _consequence(process, uncopied),
    ]
    if container := _CONTAINERS.get(uncopied.via):
        fix = f"Make {holder} an `nn.{container}`, or reach the layers by their registered names in forward()."
    elif uncopied.via == "bound method":
        fix = f"Do not store a bound method in {holder}. Store its name, or choose between the methods in forward()."
    else:
        fix = f"In forward(), reach `{target}` through `self`, as a registered submodule, and not through {alias}."
    title = f"Every replica runs the original `{target}` on {device}, because it gets there through {alias}."
    return _Explanation(title, facts, fix, _as_module_container(process, uncopied))


def _not_an_attribute(process: Process, uncopied: UncopiedObject) -> _Explanation:
    frame = process.stacks.user_frame(uncopied.stack)
    user_class = syntax.class_at(process, frame) if frame else None
    user = user_class.node.name if user_class else process.modules.kind(uncopied.owner)
    device = device_name(uncopied.device)
    return _Explanation(
        f"`{user}` uses a {uncopied.kind} that stays on {device}, whichever GPU its replica runs on.",
        [f"None of the module's attributes holds it. {_WHAT_IS_COPIED}.", _consequence(process, uncopied)],
        "In forward(), use the input's device (`device=x.device`, `.to(x.device)`), "
        "never a stored or fixed one such as `self.device`. "
        "Pass inputs as tensors, tuples, lists or dicts: other objects, including dataclasses, are not split.",
        [],
    )


def _unregistered(process: Process, uncopied: UncopiedObject, others: list[UncopiedObject]) -> _Explanation:
    if not uncopied.path:
        return _not_an_attribute(process, uncopied)
    owner, thing = process.modules.kind(uncopied.owner), process.modules.kind(uncopied.target)
    device, expression = device_name(uncopied.device), _expression(uncopied)
    if uncopied.kind != "layer":
        thing = f"tensor of shape {words.shape(uncopied.shape)}"
    named = f"`{expression}`"
    if expression != uncopied.path and len(process.modules.lineage(uncopied.owner)) > 1:
        named += f" (`{process.modules.label(uncopied.owner)}.{uncopied.path}`)"
    facts = [
        f"{named} is a {thing} on {device}, {_held_how(process, uncopied)}.",
        f"{_WHAT_IS_COPIED}.",
        _consequence(process, uncopied),
    ]
    if siblings := [each for each in others if each.path and _attribute(each) != _attribute(uncopied)]:
        facts.append(f"Not registered either: {words.listing(f'`{_expression(each)}`' for each in siblings)}.")
    effect = f"it stays on {device} when the model is copied to other GPUs"
    title = f"`{expression}` in `{owner}` is not registered, so {effect}."
    return _Explanation(title, facts, *_how_to_register(process, uncopied, siblings))


def _how_to_register(
    process: Process, uncopied: UncopiedObject, siblings: list[UncopiedObject]
) -> tuple[str, list[edits.Edit]]:
    name, assignment, owner = _attribute(uncopied), _assignment(process, uncopied), process.modules.kind(uncopied.owner)
    if uncopied.kind == "layer":
        fix = (
            f"Register the layer: assign it to `self`, or make `self.{name}` an `nn.ModuleList` or `nn.ModuleDict`. "
            "Until then, it is also missing from `parameters()` and from your checkpoints."
        )
        return fix, _as_module_container(process, uncopied)
    if assignment and "Parameter(" in assignment.text and uncopied.via == "attribute":
        why = "`.cuda()` or `.to()` on a parameter returns a plain tensor."
        return f"{why} Move it inside: `nn.Parameter(tensor.cuda())`.", []
    if uncopied.is_parameter:
        return "Assign the parameter to `self`, or keep several in an `nn.ParameterList`, and use it from there.", []
    buffer = f"{name}_0" if uncopied.via == "list" else re.findall(r"[A-Za-z_]\w*", uncopied.path)[-1]
    fix = f'In `{owner}.__init__`, make it a buffer: `self.register_buffer("{buffer}", ...)`.'
    if uncopied.via != "attribute":
        return f"{fix} Then use `self.{buffer}` in forward(), or pass it on from there.", []
    if changes := _as_buffer(process, uncopied):
        changes += [edit for each in siblings for edit in _as_buffer(process, each)]
    return fix, changes


def _as_buffer(process: Process, uncopied: UncopiedObject) -> list[edits.Edit]:
    assignment = _assignment(process, uncopied)
    if not assignment or uncopied.via != "attribute" or uncopied.kind != "tensor" or "Parameter" in assignment.text:
        return []
    # Not persistent, so that existing checkpoints still load.
    value = assignment.at(assignment.node.value).text
    return [edits.replace(assignment, f'self.register_buffer("{uncopied.path}", {value}, persistent=False)')]
