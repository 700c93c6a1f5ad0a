"""Imports follow the layer order, and mixtures import no heavy dependency."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import mmcore

# A module may import from its own layer and from earlier ones.
LAYERS = [
    {
        "_kernels",
        "_types",
        "_native",
        "_caching",
        "_tables",
        "_validation",
        "_estimator",
        "_progress",
        "_parallel",
        "_lazy_import",
    },
    {"mixture", "neighbors", "pca", "metrics", "fusion", "media", "features"},
    {"scoring", "datasets", "serialization"},
    {"backends"},
    {"recognizer"},
    {"studies"},
    {"report"},
    {"cli", "__main__"},
]
ROOT = Path(mmcore.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def iterate_imports(module):
    """Yield the dotted name of all that a module imports, at its top or in a function."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_longest_prefix(name, prefixes):
    return max((prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")), key=len)


def find_internal_imports(module):
    names = (name.partition(".") for name in iterate_imports(module))
    return {
        find_longest_prefix(rest, MODULES)
        for package, _, rest in names
        if package == "mmcore" and rest != "__version__"
    }


@pytest.mark.parametrize("module", sorted(MODULES))
def test_module_imports_no_later_layer(module):
    def get_layer(name):
        return next(index for index, layer in enumerate(LAYERS) if name.split(".")[0] in layer)

    assert [
        name for name in find_internal_imports(module) if get_layer(name) > get_layer(module)
    ] == []


def test_import_graph_is_acyclic():
    order = TopologicalSorter(
        {module: find_internal_imports(module) for module in MODULES}
    ).static_order()
    assert sorted(order) == sorted(MODULES)


@pytest.mark.parametrize(
    ("package", "importer"), [("mmcore._kernels", "_native"), ("sklearn", "_estimator")]
)
def test_package_has_a_single_importer(package, importer):
    importers = {m for m in MODULES if any(name.startswith(package) for name in iterate_imports(m))}
    assert importers == {importer}


@pytest.mark.parametrize(
    "statement",
    [
        "mmcore.save(mmcore.GaussianMixture().fit([[0, 1], [2, 5], [1, 1]]), 'model')",
        "mmcore.load(sys.argv[1]).score_samples([[0, 1]])",
    ],
)
def test_fitting_saving_and_loading_a_mixture_import_no_heavy_dependency(statement, tmp_path):
    code = f"import sys, mmcore; {statement}; print(*sys.modules)"
    model_path = Path(__file__).parent / "models_v1/mixture.npz"
    command = [sys.executable, "-c", code, model_path]
    output = subprocess.check_output(command, text=True, cwd=tmp_path)
    heavy_modules = {"scipy", "sklearn", "matplotlib", "dask", "rich", "PIL", "soundfile", "soxr"}
    assert heavy_modules.intersection(output.split()) == set()


def test_loading_a_recognizer_imports_no_scipy_subpackage():
    code = "import sys, mmcore; mmcore.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, Path(__file__).parent / "models_v1/robust.npz"]
    modules = subprocess.check_output(command, text=True).split()
    heavy_modules = {"scipy.special", "scipy.ndimage", "scipy.optimize", "skimage", "matplotlib"}
    assert heavy_modules.intersection(modules) == set()
