"""`fit` resumes the checkpoints that 0.2.0 wrote in format 2."""

import functools
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import serialization

from tests.state_import.runs import compute_relative_error
from tests.stored.format_1.cases import get_case_name
from tests.stored.format_2 import cases

STORED = Path(cases.__file__).parent
RESULTS = serialization.msgpack_restore((STORED / "fit_results.msgpack").read_bytes())
# Each run, its stored length and its continued length.
RUNS = {get_case_name(x): (functools.partial(cases.run_fit, x), 3, 4) for x in cases.FIT_CASES}
RUNS["stream"] = cases.run_stream_fit, 7, 12


@pytest.mark.parametrize("name", RUNS)
def test_the_stored_run_continues(name, tmp_path):
    (run, stored_length, continued_length), expected = RUNS[name], RESULTS[name]
    directory = shutil.copytree(STORED / f"fit_{name}", tmp_path / "run")
    opened = run(stored_length, checkpoint_dir=directory)
    chex.assert_trees_all_equal(
        (opened.best_params, dict(opened.history)), (expected["best_params"], expected["history"])
    )
    widened = jax.tree.map(np.float32, (opened.params, expected["params"]))
    chex.assert_trees_all_close(*widened, rtol=1e-6 if "bfloat16-" not in name else 2**-7)

    continued = run(continued_length, checkpoint_dir=directory)
    error = compute_relative_error(continued.params, expected["continued_params"], opened.params)
    if name.startswith("auto"):  # Its recipe has changed, so only the direction is the same.
        assert error < 0.5
    else:
        assert error < (0.1 if "bfloat16" in name else 1e-3)
