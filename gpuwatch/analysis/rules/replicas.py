"""A replica uses something that DataParallel did not copy to its GPU."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import boards_at, crashed_with, data_parallels, device_name, ids
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import Stray

_WHAT_IS_COPIED = "For each GPU, DataParallel copies only what is registered: parameters, buffers and submodules"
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


def uncopied(evidence: Evidence, program: Program) -> Iterator[Finding]:
    # A script may catch the error and carry on; it was an error all the same.
    strays = sorted(program.log.all(Stray), key=lambda stray: not stray.crashed)
    for kinds, describe in ((("original",), _original), (("tensor", "layer"), _unregistered)):
        if found := [stray for stray in strays if stray.kind in kinds]:
            stray = found[0]
            title, facts, fix, changes = _wrapped_twice(program) or describe(program, stray, found[1:])
            yield Finding(
                id="replica-uses-original" if stray.kind == "original" else "unregistered-tensor",
                severity="critical",
                devices=ids(boards_at(evidence, program, sorted({each.replica_device for each in found}))),
                title=title,
                evidence=facts,
                fix=fix,
                location=program.locate(stray.stack)
                or (program.locate(program.raised.stack) if program.raised else None),
                diff=edits.diff(changes),
                modules=[program.path(stray.owner)],
                explains_crash=stray.crashed and crashed_with(evidence, "in replica"),
            )


def _wrapped_twice(program: Program) -> tuple[str, list[str], str, list[edits.Edit]] | None:
    wrappers = data_parallels(program)
    for outer in (each for each in wrappers if each.calls):
        inside = set(program.subtree(outer.inner))
        if inner := next((each for each in wrappers if each.module in inside), None):
            places = (
                f"The inner one was built{at(program.locate(inner.stack))}, and the "
                f"outer{at(program.locate(outer.stack))}."
            )
            why = (
                "A replica's weights are plain tensors and not parameters, so the inner wrapper cannot copy them again."
            )
            return "The model is wrapped in DataParallel twice.", [places, why], "Keep only the outer wrapper.", []
    return None


def _expression(stray: Stray) -> str:
    is_variable = stray.via == "global" or (stray.via == "closure" and stray.kind == "tensor")
    return stray.path if is_variable else f"self.{stray.path}"


def _attribute(stray: Stray) -> str:
    return re.split(r"\W", stray.path)[0]


def _assignment(program: Program, stray: Stray) -> syntax.Piece | None:
    return syntax.assignment_to(program, program.kind(stray.owner), _attribute(stray)) if stray.path else None


def _consequence(program: Program, stray: Stray) -> str:
    where = at(program.locate(stray.stack))
    if stray.crashed:
        return (
            f"So the replica on cuda:{stray.replica_device} met a tensor on {device_name(stray.device)}{where}, "
            "and failed."
        )
    return (
        f"So the replica on cuda:{stray.replica_device} sent its share of the work to "
        f"{device_name(stray.device)}{where}."
    )


def _as_module_container(assignment: syntax.Piece | None, stray: Stray) -> list[edits.Edit]:
    container = {"list": "ModuleList", "dict": "ModuleDict"}.get(stray.via)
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


def _original(program: Program, stray: Stray, others: list[Stray]) -> tuple[str, list[str], str, list[edits.Edit]]:
    owner, target, assignment = program.kind(stray.owner), program.label(stray.target), _assignment(program, stray)
    alias = f"`{_expression(stray)}`" if stray.path else "a reference that is not registered"
    holder = f"`self.{_attribute(stray)}`"
    facts = [
        (
            f"{alias} in `{owner}` is "
            f"{_HOLDERS.get(stray.via, 'outside the module tree')}{at(syntax.place(assignment), ', set at ')}, and "
            f"leads to the original `{target}` ({program.kind(stray.target)}) on {device_name(stray.device)}."
        ),
        f"{_WHAT_IS_COPIED}. Every other attribute is shared as it is, so it still points at the originals.",
        _consequence(program, stray),
    ]
    if stray.via in ("list", "dict"):
        fix = (
            f"Make {holder} an `nn.Module{stray.via.title()}`, or reach the layers by their registered names in "
            "forward()."
        )
    elif stray.via == "bound method":
        fix = f"Do not store a bound method in {holder}. Store its name, or choose between the methods in forward()."
    else:
        fix = f"In forward(), reach `{target}` through `self`, as a registered submodule, and not through {alias}."
    title = (
        f"Every replica runs the original `{target}` on {device_name(stray.device)}, because it gets there through "
        f"{alias}."
    )
    return title, facts, fix, _as_module_container(assignment, stray)


def _unregistered(program: Program, stray: Stray, others: list[Stray]) -> tuple[str, list[str], str, list[edits.Edit]]:
    owner, device = program.kind(stray.owner), device_name(stray.device)
    if not stray.path:
        thing, frame = "layer" if stray.kind == "layer" else "tensor", program.user_frame(stray.stack)
        user_class = syntax.class_at(program, frame) if frame else None
        title = (
            f"`{user_class.node.name if user_class else owner}` uses a {thing} that stays on {device}, whichever GPU "
            "its replica runs on."
        )
        facts = [f"None of the module's attributes holds it. {_WHAT_IS_COPIED}.", _consequence(program, stray)]
        fix = (
            "In forward(), use the input's device (`device=x.device`, `.to(x.device)`), never a stored or fixed one "
            "such as "
            "`self.device`. Pass inputs as tensors, tuples, lists or dicts: other objects, dataclasses among them, "
            "are not split."
        )
        return title, facts, fix, []
    name, expression, assignment = _attribute(stray), _expression(stray), _assignment(program, stray)
    thing = (
        f"a {program.kind(stray.target)}" if stray.kind == "layer" else f"a tensor of shape {words.shape(stray.shape)}"
    )
    full_path = f" (`{program.label(stray.owner)}.{stray.path}`)" if expression != stray.path else ""
    facts = [
        f"`{expression}`{full_path * (len(program.lineage(stray.owner)) > 1)} is {thing} on {device}, "
        f"{_HOLDERS[stray.via]}{at(syntax.place(assignment), ', set at ')}.",
        f"{_WHAT_IS_COPIED}.",
        _consequence(program, stray),
    ]
    siblings = [each for each in others if each.path and _attribute(each) != name]
    if siblings:
        facts.append(f"Not registered either: {words.listing(f'`{_expression(each)}`' for each in siblings)}.")
    if stray.kind == "layer":
        fix = (
            f"Register the layer: assign it to `self`, or make `self.{name}` an `nn.ModuleList` or `nn.ModuleDict`. "
            "Unregistered, it is also missing from `parameters()` and from your checkpoints."
        )
        changes = _as_module_container(assignment, stray)
    elif assignment and "Parameter(" in assignment.text and stray.via == "attribute":
        fix = (
            "`.cuda()` or `.to()` on a parameter returns a plain tensor. Move it inside: `nn.Parameter(tensor.cuda())`."
        )
        changes = []
    elif stray.is_parameter:
        fix = (
            "Register it: assign the parameter to `self`, or keep several in an `nn.ParameterList`, and use it "
            "from there."
        )
        changes = []
    else:
        buffer = re.findall(r"[A-Za-z_]\w*", stray.path)[-1] if stray.via != "list" else f"{name}_0"
        rest = "" if stray.via == "attribute" else f" Then use `self.{buffer}` in forward(), or pass it on from there."
        fix = f'In `{owner}.__init__`, make it a buffer: `self.register_buffer("{buffer}", ...)`.{rest}'
        changes = [edit for each in (stray, *siblings) for edit in _as_buffer(program, each)]
        changes *= stray.via == "attribute" and bool(_as_buffer(program, stray))
    title = (
        f"`{expression}` in `{owner}` is not registered, so it stays on {device} when the model is copied to "
        "other GPUs."
    )
    return title, facts, fix, changes


def _as_buffer(program: Program, stray: Stray) -> list[edits.Edit]:
    assignment = _assignment(program, stray)
    if assignment is None or stray.via != "attribute" or stray.kind != "tensor" or "Parameter" in assignment.text:
        return []
    # Not persistent, so that existing checkpoints still load.
    value = assignment.at(assignment.node.value).text
    return [edits.replace(assignment, f'self.register_buffer("{stray.path}", {value}, persistent=False)')]
