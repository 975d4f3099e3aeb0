"""No package uses another's private names, or reaches past its `__init__`."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import instrlens

ROOT = Path(instrlens.__file__).parent
THEIRS = {"_version", "_parameters"}  # Attributes of torch that share a name with one of ours.


def names(node):
    """The name that a node defines, and those that it uses."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name], []
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return [getattr(node, "id", None) or node.attr], []
    if isinstance(node, ast.ImportFrom):
        return [], [alias.name for alias in node.names]
    return [], [node.attr] if isinstance(node, ast.Attribute) else []


def test_private_names_stay_in_their_package():
    owners, uses = defaultdict(set), []
    for file in ROOT.rglob("*.py"):
        package = file.relative_to(ROOT).parts[0]
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            defined, used = names(node)
            for name in defined:
                owners[name].add(package)
            uses += [(name, package, f"{file.name}:{node.lineno}") for name in used if name.startswith("_")]
    assert len(uses) > 100
    foreign = [(name, where) for name, package, where in uses if owners[name] and package not in owners[name]]
    assert [use for use in foreign if not use[0].endswith("__") and use[0] not in THEIRS] == []


def imports():
    """Each module's imports of ours: its own name, the other's, and whether the import is inside a function."""
    modules = {
        ".".join(file.relative_to(ROOT.parent).with_suffix("").parts): file for file in ROOT.rglob("*.py")
    }
    for name, file in modules.items():
        tree = ast.parse(file.read_text(encoding="utf-8"))
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        inside = {node for function in functions for node in ast.walk(function)}
        for node in [*tree.body, *inside]:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("instrlens"):
                for alias in node.names:
                    is_own = node.module == name.rpartition(".")[0] and not name.endswith("__init__")
                    target = (
                        f"{node.module}.{alias.name}" if is_own or node.module == "instrlens" else node.module
                    )
                    yield name.removesuffix(".__init__"), target, node in inside


def test_imports_go_through_packages_with_no_circle_and_none_inside_a_function():
    found = list(imports())
    assert len(found) > 500
    across = [(name, target) for name, target, _ in found if name.split(".")[1:2] != target.split(".")[1:2]]
    assert [one for one in across if one[1].count(".") > 1] == []
    # The command starts at once, the widget needs an extra, and the plugin vLLM. A method fits itself.
    late = {
        (name, target) for name, target, inside in found if inside and not name.startswith("instrlens.cli")
    }
    upward = ("instrlens.steering.fitted", "instrlens.fitting")
    assert late == {
        upward,
        ("instrlens.explorer.opening", "instrlens.explorer.widget"),
        ("instrlens.serving", "instrlens.serving.plugin"),
    }
    graph = graphlib.TopologicalSorter()
    for name, target, _ in found:
        if (name, target) != upward:
            graph.add(name, target)
    graph.prepare()  # It raises on a circle.


def test_the_scripts_import_names_that_exist():
    """Most of them run for too long to be tests."""
    root = Path(__file__).parents[1]
    scripts = [*root.glob("examples/*.py"), *root.glob("benchmarks/*.py")]
    imports = [
        ast.unparse(node)
        for script in scripts
        for node in ast.walk(ast.parse(script.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("instrlens")
    ]
    assert imports
    exec("\n".join(imports), {})
