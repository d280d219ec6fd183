"""A replica uses something that DataParallel did not copy to its GPU."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import boards_at, crashed_with, data_parallels, device_name, ids
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, Stray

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


def uncopied(evidence: Evidence, program: Program) -> Iterator[Finding]:
    # A script may catch the error and carry on; it was an error all the same.
    strays = sorted(program.log.all(Stray), key=lambda stray: not stray.crashed)
    originals = [stray for stray in strays if stray.kind == "original"]
    if compiled := _compiled_inside(evidence, program, bool(originals)):
        yield compiled
        return
    if not (found := originals or strays):
        return
    stray, *others = found
    said = _wrapped_twice(program) or (
        _original(program, stray) if originals else _unregistered(program, stray, others)
    )
    yield Finding(
        id="replica-uses-original" if originals else "unregistered-tensor",
        severity="critical",
        devices=ids(boards_at(evidence, program, sorted({each.replica_device for each in found}))),
        title=said.title,
        evidence=said.facts,
        fix=said.fix,
        location=program.locate(stray.stack) or program.locate(program.raised.stack if program.raised else NONE),
        diff=edits.diff(said.changes),
        modules=[program.path(stray.owner)],
        explains_crash=stray.crashed and crashed_with(evidence, "in replica"),
    )


def _compiled_inside(evidence: Evidence, program: Program, met_original: bool) -> Finding | None:
    """A compiled module passes every assignment on to its original, so copying it ties that into a loop."""
    raised = program.raised if evidence.job.crashed is program else None
    if not raised or not crashed_with(evidence, "in replica") or not (met_original or raised.kind == "RecursionError"):
        return None
    for wrapper in (each for each in data_parallels(program) if each.calls):
        if any(program.kind(module) == "OptimizedModule" for module in program.subtree(wrapper.inner)):
            return Finding(
                id="replica-uses-original",
                severity="critical",
                devices=ids(boards_at(evidence, program, wrapper.device_ids[1:])),
                title="DataParallel cannot copy a module from `torch.compile`: every replica runs the original.",
                evidence=[
                    f"The wrapper{at(program.locate(wrapper.stack), ' built at ')} holds a compiled module, "
                    "whose `forward` and attributes stay bound to the module that was compiled."
                ],
                fix="Wrap first and compile after: `torch.compile(nn.DataParallel(model))`. "
                "Or use `DistributedDataParallel`, which copies nothing.",
                location=program.locate(wrapper.stack) or program.locate(raised.stack),
                modules=[program.path(wrapper.inner)],
                explains_crash=True,
            )
    return None


def _wrapped_twice(program: Program) -> _Explanation | None:
    wrappers = data_parallels(program)
    for outer in (each for each in wrappers if each.calls):
        inside = set(program.subtree(outer.inner))
        if inner := next((each for each in wrappers if each.module in inside), None):
            inner_at, outer_at = (at(program.locate(each.stack)) for each in (inner, outer))
            facts = [
                f"The inner one was built{inner_at}, and the outer{outer_at}.",
                "A replica's weights are plain tensors and not parameters, so the inner wrapper cannot copy them.",
            ]
            return _Explanation(
                "The model is wrapped in DataParallel twice.", facts, "Keep only the outer wrapper.", []
            )
    return None


def _expression(stray: Stray) -> str:
    is_variable = stray.via == "global" or (stray.via == "closure" and stray.kind == "tensor")
    return stray.path if is_variable else f"self.{stray.path}"


def _attribute(stray: Stray) -> str:
    return re.split(r"\W", stray.path)[0]


def _assignment(program: Program, stray: Stray) -> syntax.Piece | None:
    return syntax.assignment_to(program, program.kind(stray.owner), _attribute(stray)) if stray.path else None


def _consequence(program: Program, stray: Stray) -> str:
    replica, other = f"the replica on cuda:{stray.replica_device}", device_name(stray.device)
    where = at(program.locate(stray.stack))
    if stray.crashed:
        return f"So {replica} met a tensor on {other}{where}, and failed."
    return f"So {replica} sent its share of the work to {other}{where}."


def _held_how(program: Program, stray: Stray) -> str:
    assigned = syntax.place(_assignment(program, stray))
    return _HOLDERS.get(stray.via, "outside the module tree") + at(assigned, ", set at ")


def _as_module_container(program: Program, stray: Stray) -> list[edits.Edit]:
    assignment, container = _assignment(program, stray), _CONTAINERS.get(stray.via)
    value = assignment and assignment.at(assignment.node.value)
    if not value or not container or not re.fullmatch(r"\w+\[[^]]*\]", stray.path):
        return []
    # A ModuleList takes only modules, and a ModuleDict only names as keys.
    plain_items = not any(
        isinstance(node, ast.Lambda) or syntax.callee(node) == "partial" for node in ast.walk(value.node)
    )
    if not plain_items or (stray.via == "dict" and "['" not in stray.path):
        return []
    return [edits.replace(value, f"torch.nn.{container}({value.text})"), *edits.ensure_import(value, "torch")]


def _original(program: Program, stray: Stray) -> _Explanation:
    owner, target, device = program.kind(stray.owner), program.label(stray.target), device_name(stray.device)
    alias = f"`{_expression(stray)}`" if stray.path else "a reference that is not registered"
    holder = f"`self.{_attribute(stray)}`"
    facts = [
        f"{alias} in `{owner}` is {_held_how(program, stray)}, "
        f"and leads to the original `{target}` ({program.kind(stray.target)}) on {device}.",
        f"{_WHAT_IS_COPIED}. Every other attribute is shared as it is, so it still points at the originals.",
        _consequence(program, stray),
    ]
    if container := _CONTAINERS.get(stray.via):
        fix = f"Make {holder} an `nn.{container}`, or reach the layers by their registered names in forward()."
    elif stray.via == "bound method":
        fix = f"Do not store a bound method in {holder}. Store its name, or choose between the methods in forward()."
    else:
        fix = f"In forward(), reach `{target}` through `self`, as a registered submodule, and not through {alias}."
    title = f"Every replica runs the original `{target}` on {device}, because it gets there through {alias}."
    return _Explanation(title, facts, fix, _as_module_container(program, stray))


def _held_by_nothing(program: Program, stray: Stray) -> _Explanation:
    frame = program.user_frame(stray.stack)
    user_class = syntax.class_at(program, frame) if frame else None
    user = user_class.node.name if user_class else program.kind(stray.owner)
    return _Explanation(
        f"`{user}` uses a {stray.kind} that stays on {device_name(stray.device)}, whichever GPU its replica runs on.",
        [f"None of the module's attributes holds it. {_WHAT_IS_COPIED}.", _consequence(program, stray)],
        "In forward(), use the input's device (`device=x.device`, `.to(x.device)`), "
        "never a stored or fixed one such as `self.device`. "
        "Pass inputs as tensors, tuples, lists or dicts: other objects, dataclasses among them, are not split.",
        [],
    )


def _unregistered(program: Program, stray: Stray, others: list[Stray]) -> _Explanation:
    if not stray.path:
        return _held_by_nothing(program, stray)
    owner, device, expression = program.kind(stray.owner), device_name(stray.device), _expression(stray)
    thing = program.kind(stray.target) if stray.kind == "layer" else f"tensor of shape {words.shape(stray.shape)}"
    named = f"`{expression}`"
    if expression != stray.path and len(program.lineage(stray.owner)) > 1:
        named += f" (`{program.label(stray.owner)}.{stray.path}`)"
    facts = [
        f"{named} is a {thing} on {device}, {_held_how(program, stray)}.",
        f"{_WHAT_IS_COPIED}.",
        _consequence(program, stray),
    ]
    if siblings := [each for each in others if each.path and _attribute(each) != _attribute(stray)]:
        facts.append(f"Not registered either: {words.listing(f'`{_expression(each)}`' for each in siblings)}.")
    effect = f"it stays on {device} when the model is copied to other GPUs"
    title = f"`{expression}` in `{owner}` is not registered, so {effect}."
    return _Explanation(title, facts, *_how_to_register(program, stray, siblings))


def _how_to_register(program: Program, stray: Stray, siblings: list[Stray]) -> tuple[str, list[edits.Edit]]:
    name, assignment = _attribute(stray), _assignment(program, stray)
    if stray.kind == "layer":
        fix = (
            f"Register the layer: assign it to `self`, or make `self.{name}` an `nn.ModuleList` or `nn.ModuleDict`. "
            "Unregistered, it is also missing from `parameters()` and from your checkpoints."
        )
        return fix, _as_module_container(program, stray)
    if assignment and "Parameter(" in assignment.text and stray.via == "attribute":
        why = "`.cuda()` or `.to()` on a parameter returns a plain tensor."
        return f"{why} Move it inside: `nn.Parameter(tensor.cuda())`.", []
    if stray.is_parameter:
        return "Assign the parameter to `self`, or keep several in an `nn.ParameterList`, and use it from there.", []
    buffer = f"{name}_0" if stray.via == "list" else re.findall(r"[A-Za-z_]\w*", stray.path)[-1]
    fix = f'In `{program.kind(stray.owner)}.__init__`, make it a buffer: `self.register_buffer("{buffer}", ...)`.'
    if stray.via != "attribute":
        return f"{fix} Then use `self.{buffer}` in forward(), or pass it on from there.", []
    if changes := _as_buffer(program, stray):
        changes += [edit for each in siblings for edit in _as_buffer(program, each)]
    return fix, changes


def _as_buffer(program: Program, stray: Stray) -> list[edits.Edit]:
    assignment = _assignment(program, stray)
    if assignment is None or stray.via != "attribute" or stray.kind != "tensor" or "Parameter" in assignment.text:
        return []
    # Not persistent, so that existing checkpoints still load.
    value = assignment.at(assignment.node.value).text
    return [edits.replace(assignment, f'self.register_buffer("{stray.path}", {value}, persistent=False)')]
