"""The module tree, with each module's calls on each device. Similar siblings share a row."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import Cell, Location, ModuleMap, ModuleRow
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.recording.facts import CPU, HookCoverage

_MOST_ROWS, _FEWEST_FOLDED = 1500, 3
_CPU_COLUMN = "CPU"


@dataclass(eq=False)
class _Branch:
    name: str
    kind: str
    cells: dict[str, Cell] = field(default_factory=dict)
    children: dict[object, _Branch] = field(default_factory=dict)
    wrapper: str | None = None
    location: Location | None = None
    likeness: int = 0  # equal for branches with the same structure that ran in the same places


def module_map(run: MeasuredRun, columns: dict[str, Gpu]) -> ModuleMap:
    """`columns` has the GPU that represents each group."""
    processes = dict.fromkeys([*filter(None, [run.lead]), *(p for gpu in columns.values() for p in gpu.processes[:8])])
    column_of = {gpu: title for title, gpu in columns.items()}
    top = _Branch("", "")
    for process in processes:
        titles = {index: column_of.get(gpu) for index, gpu in run.inventory.visible(process).items()}
        _add_modules(top, process, titles | {CPU: _CPU_COLUMN})
    _prune(top)
    rows: list[ModuleRow] = []
    _flatten(top, "", 0, rows)
    used_cpu = any(_CPU_COLUMN in row.cells for row in rows)
    note = "Every module call was observed."
    if any(each.sampled for process in processes for each in process.facts.all(HookCoverage)):
        note = (
            "Module calls were observed in the first steps and sampled after that. Wrappers' own calls are all counted."
        )
    if any(process.calls.some_compiled for process in processes):
        note = "Calls inside compiled code cannot be seen: a compiled module's device is inferred from its parameters."
    return ModuleMap(
        columns=[*columns, _CPU_COLUMN] if used_cpu else list(columns),
        rows=rows[:_MOST_ROWS],
        omitted=max(len(rows) - _MOST_ROWS, 0),
        note=note,
    )


def _add_modules(top: _Branch, process: Process, columns: dict[int, str | None]) -> None:
    branches: dict[int, _Branch] = {}
    roots: Counter[str] = Counter()
    for root in (module for module in process.modules.values() if module.parent not in process.modules):
        roots[root.kind] += 1
        branches[root.id] = top.children.setdefault((root.kind, roots[root.kind]), _Branch(root.kind, root.kind))
        for module in map(process.modules.__getitem__, process.modules.subtree(root.id)[1:]):
            siblings = branches[module.parent].children
            branches[module.id] = siblings.setdefault((module.name, module.kind), _Branch(module.name, module.kind))
    for wrapper in process.wrappers.values():
        if wrapper.module in branches:
            usable = wrapper.calls or wrapper.device_ids or wrapper.ranks
            branches[wrapper.module].wrapper = words.called(wrapper.calls) if usable else "no GPU to use"
    locations: dict[int, Location | None] = {}
    for call in process.calls:
        site, column = call.site, columns.get(call.site.device)
        if column and (branch := branches.get(site.module)):
            cell = branch.cells.setdefault(column, Cell(0, 0, site.shape))
            cell.calls += call.count
            cell.outside_wrapper += call.count * (site.bypassed >= 0 and site.device >= 0)
            if site.stack not in locations:
                location = process.stacks.locate(site.stack)
                locations[site.stack] = location and Location(location.file, location.line, location.function)
            branch.location = branch.location or locations[site.stack]


def _prune(branch: _Branch) -> bool:
    """Drops the models that never ran, and returns whether anything here did."""
    ran = {key: _prune(child) for key, child in branch.children.items()}
    if not branch.kind:
        branch.children = {key: child for key, child in branch.children.items() if ran[key]}
    places = tuple((column, cell.outside_wrapper > 0) for column, cell in sorted(branch.cells.items()))
    branch.likeness = hash(
        (branch.kind, places, branch.wrapper, *((c.name, c.likeness) for c in branch.children.values()))
    )
    return bool(branch.cells or branch.wrapper) or any(ran.values())


def _folding_key(child: tuple[object, _Branch]) -> object:
    """Only numbered siblings fold: a name says something that a range would hide."""
    key, branch = child
    return branch.likeness if branch.name.isdigit() else key


def _flatten(
    parent: _Branch, prefix: str, depth: int, rows: list[ModuleRow], folded_with: tuple[_Branch, ...] = ()
) -> None:
    """`folded_with` are the branches folded into `parent`, whose calls count with its own."""
    paths: Counter[str] = Counter()
    for _, alike in groupby(parent.children.items(), _folding_key):
        run = list(alike)
        for folded in [run] if len(run) >= _FEWEST_FOLDED else [[child] for child in run]:
            branch = folded[0][1]
            merged = [
                each.children[key] for each in (parent, *folded_with) for key, _ in folded if key in each.children
            ]
            paths[branch.name] += 1
            path = prefix + (branch.name if paths[branch.name] == 1 else f"{branch.name} ({paths[branch.name]})")
            cells = {
                column: Cell(
                    sum(each.cells[column].calls for each in merged),
                    sum(each.cells[column].outside_wrapper for each in merged),
                    cell.shape,
                )
                for column, cell in branch.cells.items()
            }
            name = f"{branch.name}-{folded[-1][1].name}" if len(folded) > 1 else branch.name
            rows.append(
                ModuleRow(
                    path=path,
                    name=name,
                    depth=depth,
                    repeats=len(folded),
                    cells=cells,
                    location=branch.location,
                    kind=branch.kind,
                    wrapper=branch.wrapper,
                )
            )
            _flatten(branch, f"{path}.", depth + 1, rows, tuple(merged[1:]))
