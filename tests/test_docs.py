"""The README, the manual, the docstrings and the demo do what they say."""

import collections
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from matplotlib.image import imread

import gsgd_optax as gx
from gsgd_optax import demo
from tests import oracles
from tests.helpers import START, assert_close, run_optimizer

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if EXAMPLE.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    if page.name not in ("README.md", "index.md"):
        names |= {"gx": gx, "jax": jax, "jnp": jnp, "optax": optax}
    examples = EXAMPLE.findall(page.read_text("utf-8"))
    assert any("assert" in example for example in examples)
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), names)


def get_stage_examples():
    examples = EXAMPLE.findall((ROOT / "docs/extending.md").read_text("utf-8"))
    return [example for example in examples if "make_stage(" in example]


def test_a_custom_stage_takes_under_15_lines_and_a_published_optimizer_under_25():
    assert len(get_stage_examples()) >= 5
    for example in get_stage_examples():
        assert example.count("\n") < (25 if re.search("make_(mars|sophia)", example) else 15)


@pytest.mark.parametrize("name", ["mars", "sophia"])
def test_an_optimizer_of_the_manual_follows_its_literal_version(name, x64):
    names = {"collections": collections, "gx": gx, "jax": jax, "jnp": jnp, "optax": optax}
    names |= {name: getattr(gx.extend, name) for name in gx.extend.__all__}
    exec(next(x for x in get_stage_examples() if f"def make_{name}" in x), names)
    # The Hessian is diagonal, so Sophia's estimate is exact for any signs.
    optimizer, start = names[f"make_{name}"](0.1, 0.8, 0.9, gamma=2.0), 2 * START
    actual = run_optimizer(optimizer, lambda x: jnp.cosh(x).sum(), start, 25)[-1]
    assert_close(actual, getattr(oracles, name)(start, 25, 0.1, 0.8, 0.9, 2.0))


def test_the_api_reference_lists_each_public_function_and_class_once():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    listed = re.findall(r"^\.\. auto(?:function|class):: (.*)$", text, re.MULTILINE)
    public = [
        f"{module.__name__}.{name}"
        for module in (gx, gx.extend)
        for name in module.__all__
        if f"`{name}`" not in text
        and not inspect.ismodule(getattr(module, name))
        and (module is gx or name not in gx.__all__)
    ]
    assert sorted(listed) == sorted(public)


def test_every_public_name_has_its_maths_and_an_example():
    for module in (gx, gx.policies, gx.momentum, gx.pytorch, gx.problems, gx.plot):
        for name in module.__all__:
            public = getattr(module, name)
            assert inspect.ismodule(public) or (
                "$" in public.__doc__ and ">>>" in public.__doc__
            ), name


def test_the_demo_prints_four_rows_reaches_97_percent_and_saves_a_plot(tmp_path, capsys):
    demo.main(["--output", str(tmp_path / "curves.png")])
    accuracies = [float(x) for x in re.findall(r"([\d.]+)%", capsys.readouterr().out)]
    assert len(accuracies) == 4
    assert max(accuracies) >= 97
    assert imread(tmp_path / "curves.png").std() > 0


def test_importing_loads_no_extra_and_starts_no_backend():
    program = (
        "import sys, jax, gsgd_optax; jax.config.update('jax_num_cpu_devices', 3); "
        "print(len(jax.devices('cpu')), "
        "{'flax', 'orbax', 'matplotlib', 'sklearn'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).strip()
        == "3 set()"
    )
