"""Every Python block in the manual and every docstring example runs."""

import doctest
import importlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from jaxops.autodiff import lookups
from tests.helpers import ROOT, import_nnx, sweep

pytestmark = pytest.mark.usefixtures("standard_promotion", "chosen_step")

PAGES = {
    str(path.relative_to(ROOT)): blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", sweep(PAGES, always=["README.md", "docs/trainer.md"]))
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    source = "\n".join(block for block in PAGES[page] if "nnx" not in block)
    if "import tensorflow" in source:
        pytest.importorskip("tensorflow")
    assert "assert " in source, "a page must check its own results"
    if "import keras" in source:  # It keeps the back end that it was first imported with.
        subprocess.run([sys.executable, "-c", source], check=True, timeout=600, cwd=ROOT)
        return
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile(source, page, "exec"), names)
    # Last, so that the rest of the page runs where nnx cannot.
    for block in PAGES[page]:
        if "nnx" in block:
            import_nnx()
            exec(compile(block, page, "exec"), names)


def test_the_five_lines_at_the_top_of_the_readme_train():
    (source,) = re.findall(
        r"^```py\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.M | re.S
    )
    names = {"jaxops": jaxops, "optax": optax, "batches": jnp.array([[1], [2]])}
    names["loss_fn"] = lambda params, ids: params["embedding"][ids].sum()
    names["params"] = {"embedding": jnp.zeros(4)}
    exec(source, names)
    assert (names["params"]["embedding"] < 0).tolist() == [False, True, True, False]


def assert_example_is_right(function, **names):
    names |= {"jax": jax, "jnp": jnp, "optax": optax, "jaxops": jaxops}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(function, globs=names):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0


# The result of `has_kernels` depends on the installation, and tests/backends checks each case.
@pytest.mark.parametrize(
    "name", [x for x in jaxops.__all__ if x not in ("PAD", "has_kernels") and "Stat" not in x]
)
def test_each_function_has_an_example_that_is_right(name):
    assert_example_is_right(getattr(jaxops, name))


def test_each_function_for_nnx_has_an_example_that_is_right():
    nnx, module = import_nnx(), importlib.import_module("jaxops.nnx")
    for name in module.__all__:
        assert_example_is_right(getattr(module, name), nnx=nnx)


def test_the_lookup_rule_on_the_contributing_page_works(monkeypatch):
    (source,) = re.findall(
        r"^```py\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.M | re.S
    )
    monkeypatch.setattr(lookups, "_RULES", {})
    exec(source, dict(vars(lookups)))
    rows = jaxops.sparse_grad(lambda t: jnp.flip(t, 0) @ jnp.arange(3.0), True)(jnp.ones(3))
    assert rows.to_dense().tolist() == [2, 1, 0]
