"""Rules for the package's own source code: what may import what, and where a name may appear."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import gpuwatch
from gpuwatch.analysis.rules.registry import all_rules

PACKAGE = Path(gpuwatch.__file__).parent


def nodes_in(*folders):
    """Each node of each module, also in subfolders, with the module's path inside the package."""
    for folder in folders:
        paths = sorted((PACKAGE / folder).rglob("*.py"))
        assert paths, f"{folder} has no modules"
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                yield path.relative_to(PACKAGE).as_posix(), node


def imported_by(path, node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), ".".join(["gpuwatch", *path.split("/")[:-1]]))
        return [f"{module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        return [each.value for each in node.args[:1] if isinstance(each, ast.Constant)]
    return []


@pytest.mark.parametrize(
    ("package", "packages", "libraries"),
    [
        ("analysis", "capture virtual launch report commands", "torch pynvml"),
        ("virtual", "capture analysis recording launch report commands", ""),
        ("capture", "analysis virtual launch report commands", ""),
        ("recording", "capture analysis virtual launch report commands", "torch pynvml"),
        ("report", "capture virtual launch commands", "torch pynvml"),
    ],
)
def test_a_package_does_not_import_these(package, packages, libraries):
    forbidden = (*(f"gpuwatch.{name}." for name in packages.split()), *(f"{name}." for name in libraries.split()))
    imports = {(path, name) for path, node in nodes_in(package) for name in imported_by(path, node)}
    assert any(name.startswith(f"gpuwatch.{package}.") for _, name in imports)
    assert {(path, name) for path, name in imports if f"{name}.".startswith(forbidden)} == set()


def test_only_the_rules_and_the_table_of_causes_know_a_findings_id():
    ids = set(all_rules())
    named = {(path, node.value) for path, node in nodes_in(".") if isinstance(node, ast.Constant) and node.value in ids}
    assert {id for _, id in named} == ids
    allowed = re.compile(r"analysis/rules/\w+/|analysis/causes\.py|demos/")
    assert {(path, id) for path, id in named if not allowed.match(path)} == set()


def test_torchs_private_names_are_in_one_module():
    not_torchs = {"_getframe", "_current_frames", "_replace", "_fields", "_execute_child", "_filename_map", "_thread"}
    found = set()
    for path, node in nodes_in("capture", "launch", "selftest"):
        own = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
        name = getattr(node, "attr", None) or getattr(node, "module", None) or getattr(node, "value", None)
        if isinstance(name, str) and not own and re.fullmatch(r"(torch[\w.]*\.)?_[A-Za-z][\w.]*", name):
            found.add((path, name))
    assert {path for path, name in found if name not in not_torchs} == {"capture/core/internals.py"}
