"""Every state that 0.2.0 stored continues the run that 0.2.0 continued."""

import functools
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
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


@pytest.mark.parametrize("name", [*RESTACKED, "muon-float32-None", "pytorch.muon-float32-None"])
def test_run_continues(name):
    optimizer, params, state = import_case(name)
    leafless = runs.remove_leafless_nodes(ENTRIES[name]["state"])
    chex.assert_trees_all_equal(gx.import_state(optimizer, params, leafless), state)
    # Compact state is rounded with other random bits.
    tolerance = {None: 2e-4, "bfloat16": 0.01, "int8": 0.12}[CASES[name][2]]
    if CASES[name][0] in ("auto_orthogonalized", "pytorch.muon"):
        tolerance = 0.12  # Other coefficients, and other rounding errors in bfloat16.
    actual = continue_run(optimizer, params, state)
    assert (
        runs.compute_relative_error(actual, ENTRIES[name]["continued_params"], params) < tolerance
    )
