"""Acts once a module has been imported, without importing it first."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from gpuwatch.tracebacks import drop_own_frames


class _Finder:
    """Adds a callback to the loader that the other finders choose."""

    def __init__(
        self, name: str, callback: Callable[[ModuleType], object], before: Callable[[], object] | None
    ) -> None:
        self.name, self.callback, self.before = name, callback, before

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return None
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            if self.before:
                self.before()
            try:
                execute(module)
            except BaseException as error:
                drop_own_frames(error)
                raise
            if self.cancel():
                self.callback(sys.modules[name])

        vars(loader)["exec_module"] = execute_and_call
        return spec

    def cancel(self) -> bool:
        """Returns whether the callback was still due."""
        waiting = self in sys.meta_path
        # A new list, because another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        return waiting


def after_import(
    name: str, callback: Callable[[ModuleType], object], before: Callable[[], object] | None = None
) -> Callable[[], object]:
    """Calls back with the module once it is imported, or now if it already is. Returns a function that cancels."""
    finder = _Finder(name, callback, before)
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path = [finder, *sys.meta_path]
    return finder.cancel
