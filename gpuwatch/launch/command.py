"""Turns what follows `gpuwatch run` into a command, and refuses one that cannot start."""

import importlib.machinery
import os
import shutil
import sys
from pathlib import Path

from gpuwatch.errors import GpuwatchError


def resolve(words: list[str], is_module: bool) -> list[str]:
    if not words:
        raise GpuwatchError("nothing to run: give a script, -m and a module, or -- and a command")
    first = Path(words[0])
    if is_module:
        package = words[0].partition(".")[0]
        # Looked up without importing it: that would run the user's code here.
        in_this_folder = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
        if not package or not (in_this_folder or any(finder.find_spec(package, None) for finder in sys.meta_path)):
            raise GpuwatchError(f"no such module: {words[0]}")
        return [sys.executable, "-m", *words]
    if words[0].startswith("-"):
        raise GpuwatchError(f"no such option: {words[0]}")
    if first.suffix == ".ipynb":
        raise GpuwatchError(f"{first} is a notebook: use `with gpuwatch.watch():` in a cell")
    if first.suffix != ".py":
        # gpuwatch's own environment comes last, so that `torchrun` is found even where it is not activated.
        if shutil.which(words[0]):
            return words
        if beside := shutil.which(words[0], path=os.path.dirname(sys.executable)):
            return [beside, *words[1:]]
    if not first.exists():
        raise GpuwatchError(f"no such {'script' if first.suffix == '.py' else 'script or command'}: {words[0]}")
    if first.is_dir() and not (first / "__main__.py").exists():
        raise GpuwatchError(f"{first} is a folder, not a script")
    if not os.access(first, os.R_OK):
        raise GpuwatchError(f"cannot read {first}: permission denied")
    if first.suffix == ".sh":
        raise GpuwatchError(f"{first} is not a Python script: try `gpuwatch run -- bash {first}`")
    return [sys.executable, *words]


def short_name(words: list[str]) -> str:
    """For the run's folder: "train" for `torchrun --nproc-per-node 8 train.py`."""
    scripts = [word for word in words if word.endswith(".py")]
    module = words[words.index("-m") + 1 :][:1] if "-m" in words else []
    first_argument = [word for word in words[1:2] if Path(words[0]).name.startswith("python") and word[:1] != "-"]
    return Path(scripts[0]).stem if scripts else Path((module or first_argument or words)[0]).name
