"""Gives each module a number and a place in its model's tree."""

from __future__ import annotations

import gc
import itertools
import math
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gpuwatch.capture.core.internals import is_built_module, is_replica, module_identity, own_parameters, submodules
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.weak_registry import WeakRegistry
from gpuwatch.capture.torch_access.patching import guard_and_skip_dynamo, is_tracing, never_compile
from gpuwatch.capture.torch_access.tensor_info import bytes_of, shape_of
from gpuwatch.masking import valid_unicode
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Module


@dataclass(eq=False, slots=True)
class ModuleRecord:
    fact: Module
    parent: ModuleRecord | None = None
    wrapper_id: int = NONE  # of the DataParallel or DDP that contains it
    work_per_element: float = 1.0  # of its input
    subtree_bytes: int = 0  # of parameters, its children's too
    sites: dict[tuple[int, ...], int] = field(default_factory=dict)


def living_modules() -> list[nn.Module]:
    """Finds all modules. It runs only C code, so no other thread runs while we hold its half-built tuples."""
    objects, again = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    found = list(itertools.compress(objects, map(nn.Module.__subclasscheck__, map(type, again))))
    return [module for module in found if is_built_module(module) and not is_replica(module)]


class ModuleTree:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._stacks = recorder, recorder.stacks
        self._records: WeakRegistry[ModuleRecord] = WeakRegistry()
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._parents: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._parents_limit = 1000

    def start(self, existing: list[nn.Module]) -> None:
        recorder = self._recorder
        for parent in existing:
            for name, child in _children(parent):
                self._note_parent(parent, name, child)
        registered = guard_and_skip_dynamo(recorder, sources.MODULES, self._registered)

        def on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if not is_tracing() and child is not None and not is_replica(parent):
                registered(parent, name, child)

        never_compile(on_registration)
        never_compile(is_replica)
        recorder.on_close(nn.modules.module.register_module_module_registration_hook(on_registration).remove)

    def find(self, module: nn.Module) -> ModuleRecord | None:
        return self._records.find(module_identity(module))

    def record_of(self, module: nn.Module) -> ModuleRecord:
        if record := self.find(module):
            return record
        with self._lock:
            self._walk(self._root_of(module), None, "", set())
            return self.find(module) or self._walk(module, None, "", set())

    def _registered(self, parent: nn.Module, name: str, child: Any) -> None:
        if not isinstance(child, nn.Module) or not is_built_module(child):
            return
        with self._lock:
            self._note_parent(parent, name, child)
            if (record := self.find(child)) and record.parent is None:
                adopter = self.record_of(parent)
                adopter.subtree_bytes += record.subtree_bytes
                self._adopt(record, adopter, name)

    def _note_parent(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if self._parent_of(child) is None:
            self._parents[id(child)] = weakref.ref(parent), name
        if len(self._parents) > self._parents_limit:
            self._parents = {key: entry for key, entry in self._parents.items() if entry[0]() is not None}
            self._parents_limit = 2 * len(self._parents) + 1000

    def _parent_of(self, child: nn.Module) -> nn.Module | None:
        reference, name = self._parents.get(id(child), (lambda: None, ""))
        parent = reference()
        is_attached = parent is not None and name in submodules(parent) and submodules(parent)[name] is child
        return parent if is_attached else None

    def _root_of(self, module: nn.Module) -> nn.Module:
        seen = {id(module)}
        while (parent := self._parent_of(module)) is not None and id(parent) not in seen:
            seen.add(id(parent))
            module = parent
        return module

    def _walk(self, module: nn.Module, parent: ModuleRecord | None, name: str, seen: set[int]) -> ModuleRecord:
        seen.add(id(module))
        record = self.find(module)
        if record is None:
            kind = type(module).__name__
            place = (parent.fact.id, name, kind) if parent else (self._stacks.user_part(self._stacks.here()), kind)
            record = self._records.assign(module_identity(module), place, lambda: self._describe(module, parent, name))
            record.wrapper_id = NONE
        elif parent and record.parent is None:
            self._adopt(record, parent, name)
        record.subtree_bytes = record.fact.parameter_bytes
        for child_name, child in _children(module):
            first_parent = self._parent_of(child)
            if first_parent is not None and first_parent is not module:  # a shared layer keeps its first name
                record.subtree_bytes += bytes_of(child.parameters())
            elif id(child) not in seen:
                record.subtree_bytes += self._walk(child, record, child_name, seen).subtree_bytes
        return record

    def _describe(self, module: nn.Module, parent: ModuleRecord | None, name: str) -> ModuleRecord:
        fact = Module(
            id=next(self._numbers),
            parent=parent.fact.id if parent else NONE,
            name=name if name.isascii() else valid_unicode(name),
            kind=type(module).__name__,
            parameter_bytes=bytes_of(own_parameters(module).values()),
        )
        self._recorder.add(fact)
        return ModuleRecord(fact, parent, work_per_element=_work_per_element(module))

    def _adopt(self, child: ModuleRecord, parent: ModuleRecord, name: str) -> None:
        ancestor: ModuleRecord | None = parent
        while ancestor and ancestor is not child:
            ancestor = ancestor.parent
        if ancestor is None:
            child.parent, child.fact.parent, child.fact.name = parent, parent.fact.id, valid_unicode(name)
            self._recorder.update(child.fact)


def _work_per_element(module: nn.Module) -> float:
    """Estimates the multiplications of a matrix product or a convolution. An embedding only reads one row."""
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return module.embedding_dim
    shapes = (shape_of(each) or [] for each in own_parameters(module).values() if each is not None)
    return max(sum(math.prod(shape) / max(shape[1], 1) for shape in shapes if len(shape) > 1), 1.0)


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, child) for name, child in submodules(module).items() if isinstance(child, nn.Module)]
