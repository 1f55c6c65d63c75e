"""Imports point one way."""

import ast
import graphlib
import inspect
from pathlib import Path

import gsgd_optax as gx

ROOT = Path(gx.__file__).parent
# A module imports from its own layer and from those after it.
LAYERS = [
    {"demo"},
    {"__init__"},
    {"plot", "problems", "pytorch"},
    {"training"},
    {"state_import"},
    {"presets"},
    {"wrappers", "policies", "momentum"},
    {"stages"},
    {"extend"},
    {"matrix"},
    {"builders"},
    {"precision"},
    {"core", "extras"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")
}


def get_imports(module):
    """The modules of the package that `module` imports anywhere, lazily too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names |= {(node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {(alias.name, "__init__") for alias in node.names}
    imports = set()
    for source, name in names:
        if source.split(".")[0] == "gsgd_optax":
            assert not name.startswith("_") or name == "__init__", f"{module} imports {name}"
            parts = source.split(".")[1:]
            candidates = [*parts, name], [*parts, name, "__init__"], parts, [*parts, "__init__"]
            imports.add(next(x for x in map(".".join, candidates) if x in MODULES))
    return imports


GRAPH = {module: get_imports(module) for module in MODULES}


def get_package(module):
    return module.split(".")[0]


def get_imported_packages(package):
    imports = (x for module in GRAPH if get_package(module) == package for x in GRAPH[module])
    return set(map(get_package, imports))


def test_imports_point_down_the_layers_with_no_cycle():
    depth = {package: index for index, layer in enumerate(LAYERS) for package in layer}
    for module, imports in GRAPH.items():
        for imported in imports:
            assert depth[get_package(imported)] >= depth[get_package(module)], (module, imported)
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_built_in_stages_and_policies_use_only_the_public_extension_api():
    assert get_imported_packages("stages") == {"stages", "extend"}
    assert get_imported_packages("policies") == {"policies", "stages", "extend"}
    assert get_imported_packages("momentum") == {"policies", "stages", "extend"}
    public = {name: x for name, x in vars(gx.extend).items() if not name.startswith("__")}
    assert sorted(public) == sorted(gx.extend.__all__)
    assert not any(map(inspect.ismodule, public.values()))


def test_training_knows_no_stage():
    assert not get_imported_packages("training") & {"stages", "policies", "presets", "matrix"}
