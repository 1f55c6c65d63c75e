"""A state opens where its leaves have other roles than they had when it was stored."""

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
from tests.stored.format_1.cases import get_case_name
from tests.stored.format_2 import cases

ENTRIES = serialization.msgpack_restore(
    Path(cases.__file__).with_name("states_changed_roles.msgpack").read_bytes()
)
OLD_ROLES = dict.fromkeys(("shared.weight", "c_attn.weight"), gx.ParamRole("matrix", (1,), (0,)))
OLD_ROLES["A_log"] = "matrix"
STEP_COUNT = cases.STORED_STEP_COUNT


def read_buffers(state, name):
    """The leaves of every weight-shaped buffer of this name, by the weight's name."""
    fields = (x for _, x in optax.tree.get_all_with_path(state, name))
    buffers = (gx.unpack(x) for x in fields)
    return {key: x for buffer in buffers for key, x in buffer.items() if hasattr(x, "shape")}


def compute_step_norms(optimizer, params, state):
    grads = runs.make_tree(200, shapes=cases.CHANGED_ROLE_SHAPES)
    updates = jax.jit(optimizer.update)(grads, state, params)[0]
    return np.array([np.linalg.norm(x) for x in jax.tree.leaves(updates)])


@pytest.mark.parametrize("case", cases.CHANGED_ROLE_CASES, ids=get_case_name)
def test_format_2_keeps_its_count_and_momentum_and_takes_steps_of_the_usual_size(case):
    optimizer, entry = cases.make_optimizer(case), ENTRIES[get_case_name(case)]
    params = jax.tree.map(jnp.asarray, entry["params"])
    state = gx.import_state(optimizer, params, entry["state"])
    leafless = runs.remove_leafless_nodes(entry["state"])
    chex.assert_trees_all_equal(gx.import_state(optimizer, params, leafless), state)
    assert gx.diagnostics(state)["step"] == STEP_COUNT

    # The same gradients under today's roles. Only Muon and AdamW differ in their decay of m.
    jitted = optimizer._replace(update=jax.jit(optimizer.update))
    start = runs.make_tree(0, shapes=cases.CHANGED_ROLE_SHAPES)
    expected = runs.start_run(jitted, start, STEP_COUNT)
    unchanged = ("c_attn.weight", "c_attn.bias", "dense.kernel") if case[0] == "muon" else params
    actual_mu, expected_mu = (read_buffers(x, "mu") for x in (state, expected[1]))
    unit = optax.tree.get(expected[1], "gradient_unit", 1)  # The source's is 1.
    for name in unchanged:
        np.testing.assert_allclose(
            actual_mu[name], unit * expected_mu[name], atol=0.2 if case[2] else 1e-6
        )
    ratios = compute_step_norms(optimizer, params, state) / compute_step_norms(optimizer, *expected)
    assert ratios.max() < 3


def test_muon_moves_the_momentum_of_a_leaf_to_adamw_and_back():
    entry = ENTRIES["muon-float32-None"]
    params, groups = entry["params"], entry["state"]["stages"]["0"]["inner_states"]
    stored = groups["matrices"]["inner_state"]["0"]["mu"]["A_log"]
    state = gx.import_state(gx.muon(0.02), params, entry["state"])
    np.testing.assert_array_equal(read_buffers(state, "mu")["A_log"], stored)
    assert (read_buffers(state, "nu")["A_log"] > stored**2).all()
    old_optimizer = gx.muon(0.02, roles=OLD_ROLES)
    chex.assert_trees_all_equal(
        *(gx.import_state(old_optimizer, params, x) for x in (state, entry["state"]))
    )


def test_format_2_keeps_its_bases_under_its_own_roles_and_else_only_its_second_moment():
    entry = ENTRIES["auto-float32-None"]
    stored = entry["state"]["stages"]["1"]
    old, new = (
        gx.import_state(gx.auto(100, roles=x), entry["params"], entry["state"])
        for x in (OLD_ROLES, None)
    )
    # The last stack is the one with the longest fan-in.
    np.testing.assert_array_equal(
        optax.tree.get(old, "bases")[-1].fan_in.w, stored["bases"]["2"]["fan_in"]["p"]
    )
    assert not optax.tree.get(new, "bases")[-1].fan_in.w.any()
    nu, stored_nu = optax.tree.get(new, "nu"), stored["inner_state"]["0"]["nu"]
    np.testing.assert_array_equal(np.concatenate(nu.stacks[0], 1), stored_nu["c_attn.weight"])
    np.testing.assert_array_equal(nu.leaves["A_log"], stored_nu["A_log"])


def test_a_leaf_named_value_keeps_its_moments_beside_a_leaf_whose_role_changes():
    params = runs.make_tree(0, shapes={"kernel": (4, 3), "query": (3,), "value": (3,)})
    old, new = gx.soap(0.1), gx.soap(0.1, roles={"kernel": "vector"})
    source = jax.tree.map(lambda x: x + 1, old.init(params))
    nu = optax.tree.get(gx.import_state(new, params, source), "nu")
    chex.assert_trees_all_equal(nu.leaves, jax.tree.map(np.ones_like, params))


@pytest.mark.parametrize("state_dtype", [None, jnp.int8])
def test_todays_state_keeps_the_bases_of_the_leaves_whose_roles_stay(state_dtype):
    make = functools.partial(gx.auto, 100, state_dtype=state_dtype)
    old, new = make(roles=OLD_ROLES), make()
    start = runs.make_tree(0, shapes=cases.CHANGED_ROLE_SHAPES)
    params, source = runs.start_run(old._replace(update=jax.jit(old.update)), start)
    state = gx.import_state(new, params, runs.restore_untyped(source))
    chex.assert_trees_all_equal(*(optax.tree.get(x, "bases")[-1] for x in (state, source)))
    np.testing.assert_array_equal(optax.tree.get(state, "bases")[0].fan_in.u[0], np.eye(4))
    returned = gx.import_state(old, params, state)
    for name in "mu", "nu":
        actual, expected = (gx.unpack(optax.tree.get(x, name)) for x in (returned, source))
        chex.assert_trees_all_close(actual, expected, rtol=1 / 8 if state_dtype else 0, atol=1e-6)
