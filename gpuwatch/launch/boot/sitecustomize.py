"""Runs first in every Python that `gpuwatch run` starts, whatever its version, then hands over to the user's own."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start():
    # type: () -> None
    import importlib.util

    # By location, since the command may use another environment than gpuwatch's.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("gpuwatch", os.path.join(package, "__init__.py"))
    if spec and spec.loader and "gpuwatch" not in sys.modules:
        sys.modules["gpuwatch"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["gpuwatch"])
    importlib.import_module("gpuwatch.launch.startup").wait_for_torch()


def _report_old_python():
    # type: () -> None
    """Leaves a note as gpuwatch/recording/notes.py does, which this Python cannot import."""
    if "torch" in sys.modules and "GPUWATCH_NOTES" in os.environ:
        import json

        why = "gpuwatch needs Python 3.10 or later, and the script ran in Python " + sys.version.split()[0]
        with open(os.environ["GPUWATCH_NOTES"] + str(os.getpid()), "w") as note:
            json.dump({"type": "Missing", "what": "capture", "why": why, "failed": True}, note)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_this_module = sys.modules.pop("sitecustomize")
try:
    # If the user has none, `site` ignores the ImportError, as it always does.
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
finally:
    if sys.version_info >= (3, 10):  # noqa: UP036
        _start()
    else:
        __import__("atexit").register(_report_old_python)
