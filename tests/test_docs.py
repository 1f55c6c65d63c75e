"""The README, the manual, the docstrings and the demo do what they say."""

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


def test_each_custom_stage_takes_under_15_lines():
    examples = EXAMPLE.findall((ROOT / "docs/extending.md").read_text("utf-8"))
    stages = [example for example in examples if "make_stage" in example]
    assert len(stages) >= 2
    assert max(example.count("\n") for example in stages) < 15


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
