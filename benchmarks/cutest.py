"""CUTEst problems, loaded one at a time from sif2jax."""

import functools
import importlib
import importlib.util
import re
import sys
from pathlib import Path

import numpy as np

SUBPACKAGES = ("_unconstrained_minimisation", "_bounded_minimisation", "_quadratic_problems")


@functools.cache
def index_problem_modules():
    """Map each class name to its module, without running sif2jax's `__init__` files.

    They instantiate every problem, which takes over a minute.
    """
    root = Path(importlib.util.find_spec("sif2jax").origin).parent
    modules = {}
    for parts in ((), ("cutest",), *(("cutest", name) for name in SUBPACKAGES)):
        package, directory = ".".join(("sif2jax", *parts)), root.joinpath(*parts)
        spec = importlib.util.spec_from_file_location(package, directory / "__init__.py")
        sys.modules[package] = importlib.util.module_from_spec(spec)
        for path in sorted(directory.glob("*.py")):
            for name in re.findall(r"^class (\w+)\(", path.read_text(), re.MULTILINE):
                modules[name] = f"{package}.{path.stem}"
    return modules


def load_cutest_problem(name):
    """Return the loss, the start projected onto the bounds, and the bounds or None."""
    problem = getattr(importlib.import_module(index_problem_modules()[name]), name)()
    start, args = np.asarray(problem.y0, float), problem.args
    bounds = getattr(problem, "bounds", None)
    if bounds is not None and np.isfinite(bounds).any():
        bounds = tuple(np.asarray(bound, float) for bound in bounds)
        start = np.clip(start, *bounds)
    else:
        bounds = None
    return lambda x: problem.objective(x, args), start, bounds
