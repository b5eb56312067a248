"""The package keeps the shape that the architecture page gives it."""

import ast
import re

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "jaxops"
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")


def layer_of(path):
    return path.parts[0].removesuffix(".py")


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_table_of_layers():
    table = PAGE.split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.M)
    layers = ["__init__", *re.findall(r"`(\w+)`", " ".join(cells))]
    assert set(layers) == set(map(layer_of, SOURCES))
    for path, source in SOURCES.items():
        allowed = layers[layers.index(layer_of(path)) :]
        used = {name.split(".")[1] for name in imports(source) if name.startswith("jaxops.")}
        assert used <= set(allowed), path


@pytest.mark.parametrize(
    ("library", "layers"),
    [("flax", {"nnx"}), ("optax", {"training", "transforms"}), ("jaxlib", {"_compat"})],
)
def test_a_library_is_imported_only_by_the_layers_that_need_it(library, layers):
    def uses(source):
        return any(name.split(".")[0] == library for name in imports(source))

    assert {layer_of(path) for path, source in SOURCES.items() if uses(source)} == layers


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (
            r"\w\._trace\b|\._xla\b|\"_prim\"|jax\._src|\.lo_ty\b|\.__array__ =|effects=frozenset",
            "_compat.py",
        ),
        (r"broadcast_dimensions", "jaxpr/primitives.py"),
        (r"core\.Literal|core import .*Literal", "jaxpr/graph.py"),
    ],
    ids=["private", "broadcasts", "literals"],
)
def test_what_is_easy_to_get_wrong_is_read_in_one_place(pattern, home):
    assert [x.as_posix() for x, source in SOURCES.items() if re.search(pattern, source)] == [home]


def test_every_file_that_the_pages_for_contributors_name_exists():
    files = [
        path.relative_to(ROOT).as_posix()
        for folder in ("jaxops", "csrc", "tests", "benchmarks")
        for path in (ROOT / folder).rglob("*")
    ]
    named = set(
        re.findall(
            r"`([\w/]+\.(?:py|cc|h|cuh))`", PAGE + (ROOT / "CONTRIBUTING.md").read_text("utf-8")
        )
    )
    missing = {x for x in named if not any(f"/{file}".endswith(f"/{x}") for file in files)}
    assert len(named) > 30
    assert missing == {"rows/name.py", "csrc/rows/name.cc"}


def test_lazy_and_exact_share_only_what_is_in_analysis():
    for path, source in SOURCES.items():
        for package in ("lazy", "exact"):
            inside = [x for x in imports(source) if x.startswith(f"jaxops.transforms.{package}.")]
            assert package in path.parts or all(x.count(".") == 3 for x in inside), path
