"""Rules for the package's own source code: what may import what, and where a name may appear."""

import ast
import re
from pathlib import Path

import gpuwatch


def test_torchs_private_names_are_in_one_module():
    package = Path(gpuwatch.__file__).parent
    files = [path for folder in ("capture", "launch", "selftest") for path in (package / folder).glob("*.py")]
    not_torchs = {"_getframe", "_current_frames", "_replace", "_fields", "_execute_child", "_filename_map", "_thread"}
    found = set()
    for path in (path for path in files if path.name != "internals.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            own = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
            name = getattr(node, "attr", None) or getattr(node, "module", None) or getattr(node, "value", None)
            if isinstance(name, str) and not own and re.fullmatch(r"(torch[\w.]*\.)?_[A-Za-z][\w.]*", name):
                found.add((path.name, name))
    assert {each for each in found if each[1] not in not_torchs} == set()
