"""Switches on every probe that needs torch, and connects them."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from gpuwatch.capture import reductions
from gpuwatch.capture.calls import Calls
from gpuwatch.capture.choices import watch_choices
from gpuwatch.capture.collector import watch_collections
from gpuwatch.capture.compiling import Compilations
from gpuwatch.capture.devices import PROBE as DEVICES
from gpuwatch.capture.devices import Devices
from gpuwatch.capture.draws import Draws
from gpuwatch.capture.hooks import Hooks
from gpuwatch.capture.loaders import Loaders
from gpuwatch.capture.marks import Marks
from gpuwatch.capture.mask import Mask
from gpuwatch.capture.probe import Probe
from gpuwatch.capture.queues import Queues
from gpuwatch.capture.ranks import Ranks
from gpuwatch.capture.recorder import Recorder
from gpuwatch.capture.stacks import Stacks
from gpuwatch.capture.steps import Steps
from gpuwatch.capture.strays import Strays
from gpuwatch.capture.tree import Tree, living_modules
from gpuwatch.capture.wrappers import Wrappers
from gpuwatch.recording.facts import NONE, Series, Torch


class Probes:
    def __init__(self, recorder: Recorder, stacks: Stacks, models_may_exist: bool) -> None:
        self._recorder, self._stacks = recorder, stacks
        self._kinds_seen: set[str] = set()
        self._describe_torch()
        existing = living_modules() if models_may_exist else []

        Mask(recorder, stacks)
        watch_choices(recorder, stacks)
        self._devices = Devices(recorder)
        queues = None if recorder.process.virtual_gpus else Queues(recorder, self._devices)
        marks, tree = Marks(recorder), Tree(recorder, stacks, existing)
        self._probe = Probe(recorder, stacks, tree, self._devices, queues)
        wrappers, self._strays = Wrappers(recorder, stacks, tree), Strays(recorder, stacks, tree)
        calls = Calls(recorder, stacks, tree, wrappers, self._strays)
        self._hooks = Hooks(recorder, stacks, marks, calls, self._probe.this_thread_trains)
        self._steps, self._loaders = Steps(recorder, stacks, marks), Loaders(recorder, stacks, marks)
        self._reducing = reductions.Reducing(recorder, wrappers.all)
        self.mark_step: Callable[[], object] = self._steps.mark

        wrappers.adopt(existing)
        wrappers.on_new = self._probe.on_new_caller = self._hooks.prompt
        marks.on_new_series.append(self._new_series)
        self._steps.listeners.append(lambda *_: self._probe.this_thread_trains(steps=True))
        if torch.distributed.is_available():
            Ranks(recorder, stacks, marks, wrappers, self._reducing, self._joined_other_ranks)
        Compilations(recorder, stacks, self._compiler_in_play, self._probe.speed_up)
        if any("_orig_mod" in module._modules for module in existing):
            self._compiler_in_play()
        watch_collections(recorder)
        self._hooks.start()
        self._probe.start()

    def context_made(self, index: int) -> None:
        """For virtual GPUs, whose contexts appear too quickly for the probe to see which line made them."""
        self._recorder.guard(DEVICES, self._devices.context_made)(index, self._stacks.here())

    def replica_stack(self, message: str) -> int:
        """Where an error began, if DataParallel has raised it again in the calling thread."""
        return self._strays.latest_error_stack if re.search(r"Caught \w+ in replica", message) else NONE

    def _new_series(self, series: Series) -> None:
        if series.kind in ("step", "forward", "no-grad"):
            self._hooks.prompt()
            if series.kind not in self._kinds_seen:
                self._kinds_seen.add(series.kind)
                self._probe.speed_up()
                # Not sooner: asking sets up the thread pool, which the script may want to size first.
                self._describe_torch(torch.get_num_threads())

    def _joined_other_ranks(self) -> None:
        Draws(self._recorder, self._loaders)
        self._steps.listeners.append(self._recorder.guard(reductions.PROBE, self._reducing.stepped))

    def _compiler_in_play(self) -> None:
        self._hooks.give_way_to_compiler()
        self._reducing.wrappers_are_visible = False

    def _describe_torch(self, threads: int | None = None) -> None:
        self._recorder.add(Torch(version=str(torch.__version__), cuda=torch.version.cuda, threads=threads))
