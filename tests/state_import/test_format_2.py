"""Every state that 0.2.0 stored continues the run that 0.2.0 continued."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gsgd_optax as gx
from tests.state_import import runs
from tests.stored.format_1.cases import get_case_name, make_data
from tests.stored.format_2 import cases

CASES = {get_case_name(case): case for case in cases.STATE_CASES}
ENTRIES = serialization.msgpack_restore(
    Path(cases.__file__).with_name("states.msgpack").read_bytes()
)
RESTACKED = [
    name
    for name, case in CASES.items()
    if case[0] in cases.MATRIX_FACTORIES and case[0] not in ("muon", "pytorch.muon")
]
AUTO = [name for name in RESTACKED if name.startswith("auto")]  # Its recipe has changed.


def import_case(name, optimizer=None):
    optimizer, entry = optimizer or cases.make_optimizer(CASES[name]), ENTRIES[name]
    params = jax.tree.map(jnp.asarray, entry["params"])
    return optimizer, params, gx.import_state(optimizer, params, entry["state"])


def continue_run(optimizer, params, state):
    def take_step(_, carry):
        grads = jax.grad(functools.partial(cases.compute_loss, batch=make_data()))(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, cases.CONTINUED_STEP_COUNT, take_step, (params, state))[0]


@pytest.mark.parametrize("name", [name for name in CASES if name not in RESTACKED])
def test_a_state_whose_layout_is_unchanged_is_copied_bit_for_bit(name):
    state = serialization.to_state_dict(import_case(name)[2])
    chex.assert_trees_all_equal(*map(runs.remove_leafless_nodes, (state, ENTRIES[name]["state"])))


@pytest.mark.parametrize(
    "name", [*sorted({*RESTACKED} - {*AUTO}), "muon-float32-None", "pytorch.muon-float32-None"]
)
def test_run_continues(name):
    optimizer, params, state = import_case(name)
    leafless = runs.remove_leafless_nodes(ENTRIES[name]["state"])
    chex.assert_trees_all_equal(gx.import_state(optimizer, params, leafless), state)
    # Compact state is rounded with other random bits.
    tolerance = {None: 2e-4, "bfloat16": 0.01, "int8": 0.12}[CASES[name][2]]
    if CASES[name][0] == "pytorch.muon":
        tolerance = 0.12  # Other rounding errors in bfloat16.
    actual = continue_run(optimizer, params, state)
    assert (
        runs.compute_relative_error(actual, ENTRIES[name]["continued_params"], params) < tolerance
    )


@pytest.mark.parametrize("name", AUTO)
def test_auto_keeps_its_moments_and_its_count_and_goes_on_training(name):
    optimizer, params, state = import_case(name)
    leafless = runs.remove_leafless_nodes(ENTRIES[name]["state"])
    chex.assert_trees_all_equal(gx.import_state(optimizer, params, leafless), state)

    def collect_values(state, field):
        """Sorted, since v is now stacked. Of int8 state, it holds the codes."""
        paths = jax.tree.leaves_with_path(serialization.to_state_dict(state))
        arrays = [x for path, x in paths if f"'{field}'" in jax.tree_util.keystr(path)]
        return np.unique(np.concatenate([np.float32(x).ravel() for x in arrays]))

    for field in ["count", "mu"] + ["nu"] * (CASES[name][2] != "int8"):
        actual, expected = (collect_values(x, field) for x in (state, ENTRIES[name]["state"]))
        np.testing.assert_array_equal(actual[actual != 0], expected[expected != 0])
    actual = continue_run(optimizer, params, state)
    assert runs.compute_relative_error(actual, ENTRIES[name]["continued_params"], params) < 0.5


def test_arrays_may_be_in_the_boxes_of_nnx():
    optimizer, params, state = import_case("auto-float32-None")
    boxed = jax.tree.map(lambda x: {"value": x}, ENTRIES["auto-float32-None"]["state"])
    chex.assert_trees_all_equal(gx.import_state(optimizer, params, boxed), state)


def test_only_the_chain_with_auto_is_converted_as_auto():
    auto, params, expected = import_case("auto-float32-None")
    other = optax.chain(gx.scale_by_initial_rms(), gx.lr_schedule(0.1))
    optimizer = optax.chain(auto, other)
    stage, schedule = runs.restore_untyped(other.init(params)).values()
    stage["values"]["initial_rms"] = np.full((len(jax.tree.leaves(params)), 1), 0.5, np.float32)
    source = [ENTRIES["auto-float32-None"]["state"], [stage, schedule]]
    state = gx.import_state(optimizer, params, source, step_count=cases.STORED_STEP_COUNT)
    chex.assert_trees_all_equal(state[0], expected)
    np.testing.assert_array_equal(runs.flatten(state[1][0].values), 0.5)


def test_the_second_moment_of_auto_leaves_the_basis_of_a_wide_matrix(monkeypatch):
    rotated = optax.tree.get(import_case("auto-float32-None")[2], "EigenbasisState")
    monkeypatch.setattr("gsgd_optax.presets.auto._MAX_ROTATED_WIDTH", 1)
    actual = optax.tree.get(import_case("auto-float32-None")[2], "nu")
    stacks = optax.tree.get(rotated, "nu").stacks
    for (basis, _), v, actual_v in zip(rotated.bases, stacks, actual.stacks, strict=True):
        q = basis.rotate_out(jnp.eye(v.shape[1])[None], "highest")
        np.testing.assert_allclose(actual_v, q**2 @ v, rtol=1e-3)
