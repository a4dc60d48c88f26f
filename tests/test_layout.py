"""What `lint-imports` cannot check of the source's structure."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict

import pytest

from sapwood.config.pieces import PIECE_KINDS
from sapwood.config.registry import builtin
from tests.support.paths import ROOT

SOURCE = ROOT / "src"


@pytest.fixture(scope="module")
def modules():
    trees = {}
    for file in sorted(SOURCE.rglob("*.py")):
        name = ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
        trees[name] = ast.parse(file.read_text(encoding="utf-8"))
    return trees


def imported_by(tree, modules):
    """Imports inside functions and for type checkers count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in modules:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_no_files_import_each_other_in_a_cycle(modules):
    graph = {name: set(imported_by(tree, modules)) for name, tree in modules.items()}
    assert "sapwood.train.loop" in graph["sapwood.train.run"]
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that lists the cycle


def test_no_method_imports_another(modules):
    methods = {name for name in modules if name.startswith("sapwood.methods.")}
    assert len(methods) > 20
    assert [name for name in methods if methods & set(imported_by(modules[name], modules))] == []


def names_tested(tree):
    """The built-in names that code compares with a method's `name`, or with the key of one of its pieces."""
    names = {*builtin().presets, *(name for pieces in builtin().pieces.values() for name in pieces)}
    for comparison in ast.walk(tree):
        if not isinstance(comparison, ast.Compare):
            continue
        nodes = list(ast.walk(comparison))
        subjects = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}
        if subjects & {"name", *PIECE_KINDS}:
            yield from (
                node.value for node in nodes if isinstance(node, ast.Constant) and node.value in names
            )


def test_no_file_outside_a_methods_module_tests_its_name(modules):
    assert list(names_tested(ast.parse("settings.plan in ('tree', 'other')"))) == ["tree"]
    outside = {name: tree for name, tree in modules.items() if not name.startswith("sapwood.methods.")}
    assert [(name, tested) for name, tree in outside.items() for tested in names_tested(tree)] == []


def test_no_two_classes_share_a_name(modules):
    homes = defaultdict(list)
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}


def test_torch_loads_only_with_a_local_model():
    program = """
import sys
from sapwood import algorithms, doctor, evolve, forge, report, sandbox, serve, train, verifiers
import sapwood.cli.app
train.dry_run("quickstart", overrides={"algorithm.name": "spa"})
sys.exit(" ".join({"torch", "transformers", "peft"} & sys.modules.keys()) or None)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
