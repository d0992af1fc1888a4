"""A class name has one meaning in the whole package, and its imports have no cycle."""

import ast
import collections
import graphlib
from pathlib import Path

import tokensampler

PACKAGE = Path(tokensampler.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def test_no_two_classes_share_a_name():
    files = collections.defaultdict(list)
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(name)
    assert len(files) > 100
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def imports_of(tree):
    """The modules that it may import when it runs, which leaves out those for annotations."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", node.module) for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            yield from imports_of(ast.Module(node.orelse, []))
        else:
            yield from imports_of(node)


def test_no_modules_import_each_other():
    """import-linter checks the layers, and this also what lies within one."""
    graph = {
        name: {next((x for x in either if x in TREES), None) for either in imports_of(tree)}
        for name, tree in TREES.items()
    }
    assert "tokensampler.generation" in graph["tokensampler.sampler"]
    graphlib.TopologicalSorter({name: own - {name} for name, own in graph.items()}).prepare()
