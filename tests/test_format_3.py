"""The optimizer states and checkpoints that 0.3.0 stored open whole, and continue its runs."""

import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import serialization

import gsgd_optax as gx
from tests.state_import.runs import compute_relative_error
from tests.stored.format_1.cases import get_case_name
from tests.stored.format_3 import cases

STORED = Path(cases.__file__).parent
CASES = {get_case_name(case): case for case in cases.STATE_CASES}
ENTRIES = serialization.msgpack_restore((STORED / "states.msgpack").read_bytes())
RESULTS = serialization.msgpack_restore((STORED / "fit_results.msgpack").read_bytes())


def import_case(name):
    optimizer = cases.make_optimizer(CASES[name])
    params = jax.tree.map(jnp.asarray, ENTRIES[name]["params"])
    return optimizer, params, gx.import_state(optimizer, params, ENTRIES[name]["state"])


@pytest.mark.parametrize("name", CASES)
def test_a_state_is_copied_bit_for_bit(name):
    state = serialization.to_state_dict(import_case(name)[2])
    chex.assert_trees_all_equal(state, ENTRIES[name]["state"])


@pytest.mark.parametrize("name", ["auto_fused", "shampoo", "schedule_free_adamw"])
def test_a_state_continues_its_run(name):
    optimizer, params, state = import_case(name := get_case_name((name, "float32", None)))
    actual = cases.take_steps(optimizer, params, state, 3)[0]
    assert compute_relative_error(actual, ENTRIES[name]["continued_params"], params) < 0.01


@pytest.mark.parametrize("name", cases.FIT_RUNS)
def test_a_checkpoint_loads_and_continues_its_run(name, tmp_path):
    (run, _, continued_length), expected = cases.FIT_RUNS[name], RESULTS[name]
    directory = shutil.copytree(STORED / f"fit_{name}", tmp_path / "run")
    chex.assert_trees_all_equal(gx.load_params(directory), expected["params"])
    if expected["best_params"] is not None:
        chex.assert_trees_all_equal(gx.load_params(directory, best=True), expected["best_params"])

    continued = run(continued_length, checkpoint_dir=directory)
    stored_losses = expected["history"]["loss"][:-1]  # The last row may cover fewer steps.
    chex.assert_trees_all_equal(continued.history["loss"][: len(stored_losses)], stored_losses)
    error = compute_relative_error(
        continued.params, expected["continued_params"], expected["params"]
    )
    assert error < (1e-3 if name == "stream" else 0.1)  # The others have bfloat16 weights.
