"""With no extras installed, `fit` works and each missing extra is named."""

import importlib
from collections.abc import Callable

import gsgd_optax as gx

problem = gx.problems.least_squares()
arguments = problem.loss, problem.params, problem.data, gx.auto_full_batch()
result = gx.fit(*arguments, epochs=50)
assert result.history["loss"][-1] < 1e-8

calls: dict[str, Callable[[], object]] = {
    "plot": lambda: gx.plot.convergence(result),
    "checkpoint": lambda: gx.fit(*arguments, epochs=1, checkpoint_dir="unused"),
    "demo": lambda: importlib.import_module("gsgd_optax.demo"),
}
for extra, call in calls.items():
    try:
        call()
    except ModuleNotFoundError as error:
        assert f'pip install ".[{extra}]"' in str(error), error
    else:
        raise AssertionError(f"the {extra} extra should be missing")
print("Without extras, fit works and the missing ones are named.")
