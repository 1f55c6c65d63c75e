"""This package's own state, in the same or in another storage, and the properties of the result."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from jax.sharding import NamedSharding, PartitionSpec

import gsgd_optax as gx
from tests.state_import import runs


class CustomState(NamedTuple):
    total: Any
    key: Any


def make_custom_stage(state_dtype):
    spec = CustomState(gx.extend.Buffer(), lambda _: jnp.zeros(2, jnp.uint32))
    return gx.extend.make_stage(
        "custom", None, spec, state_dtype=state_dtype, scalars={"gain": 1.0}
    )


def make_chain(state_dtype):
    return optax.chain(
        make_custom_stage(state_dtype),
        gx.first_moment(optax.trace(0.5)),
        gx.heavy_ball(gx.momentum.fista(), state_dtype=state_dtype),
        gx.lr_schedule(0.1, gx.policies.adgd()),
    )


FACTORIES = {
    "adamw": lambda **x: gx.adamw(0.1, **x),
    "sgd": lambda **x: gx.sgd(0.1, 0.9, **x),
    "muon": lambda **x: gx.muon(0.1, **x),
    "soap": lambda **x: gx.soap(0.1, **x),
    "shampoo": lambda **x: gx.shampoo(0.1, **x),
    "schedule_free": lambda **x: gx.schedule_free_adamw(**x),
    "auto": lambda **x: gx.auto(100, **x),
    "auto_full_batch": lambda **_: gx.auto_full_batch(memory=2),
    "adafactor": lambda **x: gx.adafactor(0.1, 2, momentum=0.5, **x),
    "averaged": lambda **x: gx.average_params(gx.nesterov(0.1, **x)),
    "chain": make_chain,
    "nested_chain": lambda **_: optax.chain(
        gx.rescale_gradient(), optax.chain(gx.scale_by_initial_rms(), gx.lr_schedule(0.1))
    ),
    "scalars_only": lambda **_: gx.lr_schedule(0.1),
    "custom_preset": lambda **x: gx.extend.make_preset(make_chain(**x)),
    "wrapped": lambda **x: optax.MultiSteps(optax.inject_hyperparams(gx.adam)(0.1, **x), 2),
}


def fill_state(state):
    """A state with other values at every leaf, and 7 in each integer scalar."""
    rng = np.random.RandomState(0)

    def fill_leaf(x):
        if jnp.issubdtype(x.dtype, jnp.integer):
            return rng.randint(1, 100, x.shape).astype(x.dtype) if x.ndim else np.array(7, x.dtype)
        return np.asarray(rng.uniform(0.5, 1, x.shape), x.dtype)

    return jax.tree.map(fill_leaf, state)


@pytest.mark.parametrize("name", FACTORIES)
def test_same_optimizer_gives_an_identical_state(name):
    optimizer, params = FACTORIES[name](state_dtype=jnp.int8), runs.make_tree(0)
    source = fill_state(optimizer.init(params))
    chex.assert_trees_all_equal(runs.import_all_forms(optimizer, params, source), source)


@pytest.mark.parametrize("name", FACTORIES)
def test_state_survives_a_round_trip_through_int8(name):
    wide, compact = (FACTORIES[name](state_dtype=x) for x in (None, jnp.int8))
    params = runs.make_tree(0)
    source = fill_state(wide.init(params))
    state = gx.import_state(wide, params, gx.import_state(compact, params, source))
    chex.assert_trees_all_close(state, source, rtol=1 / 16)


def test_named_chain_opens_after_a_restore_has_sorted_its_names():
    params = runs.make_tree(0)
    optimizer = optax.named_chain(("b", gx.soap(0.1)), ("a", gx.soap(0.1, roles="vector")))
    source = fill_state(optimizer.init(params))
    untyped = {name: runs.restore_untyped(state) for name, state in source.items()}
    chex.assert_trees_all_equal(gx.import_state(optimizer, params, untyped), source)


def test_orbax_restore_without_a_target(tmp_path):
    optimizer, params = gx.adamw(0.1, state_dtype=jnp.int8), runs.make_tree(0, jnp.bfloat16)
    source = fill_state(optimizer.init(params))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", source)
        untyped = checkpointer.restore(tmp_path / "state")
    chex.assert_trees_all_equal(gx.import_state(optimizer, params, untyped), source)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_remainder_changes_its_width(dtype):
    params = jnp.asarray([1.5, -1.5, 1.5, 1.5, 1.0], dtype)
    source = gx.sgd(0.1).init(params)
    source = source._replace(remainder=np.int16([0x1200, -0x12C0, 0x7FF8, -0x8000, -0x4000]))
    narrow = runs.import_all_forms(gx.sgd(0.1, residual_bits=8), params, source)
    np.testing.assert_array_equal(narrow.remainder, [0x12, -0x13, 0x7F, -0x80, -0x40])
    wide = gx.import_state(gx.sgd(0.1), params, narrow)
    np.testing.assert_array_equal(wide.remainder, [0x1200, -0x1300, 0x7F00, -0x8000, -0x4000])
    absent = gx.import_state(gx.sgd(0.1, residual_bits=0), params, source)
    assert absent.remainder is None
    assert not runs.import_all_forms(gx.sgd(0.1), params, absent).remainder.any()
    with pytest.raises(ValueError, match="pass concrete params"):
        gx.import_state(gx.sgd(0.1), jax.eval_shape(lambda: params), narrow)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (gx.adabelief(0.1), gx.adam(0.1), "SecondMomentState needs nu"),
        (
            gx.gsgd(0.1),
            gx.adam(0.1),
            "needs the scalar mean_log_decay",
        ),
        (gx.adam(0.1), gx.gsgd(0.1), "source/scalars has 2 more"),
        (gx.adagrad(0.1), gx.rmsprop(0.1), "needs nu.*sum_of_squares"),
        (gx.nesterov(0.1), gx.sgd(0.1, 0.9), "needs trace.*slot/trace"),
    ],
)
def test_state_of_another_preset_raises(theirs, ours, message):
    params = runs.make_tree(0)
    with pytest.raises(ValueError, match=message):
        gx.import_state(ours, params, theirs.init(params))


def test_replicated_state_raises():
    params = runs.make_tree(0)
    source = jax.tree.map(lambda x: np.stack([x, x]), gx.adam(0.1).init(params))
    with pytest.raises(ValueError, match=r"source/counter/count must be one scalar.*pmap"):
        gx.import_state(gx.adam(0.1), params, source)


def test_boxed_complex_integer_and_empty_leaves():
    params = {
        "value": nn.Partitioned(jnp.ones(3), ("x",)),
        "complex": jnp.ones(3, jnp.complex64),
        "integer": jnp.arange(3),
        "empty": jnp.ones((0, 3)),
    }
    source = fill_state(gx.adam(0.1).init(params))
    compact = runs.import_all_forms(gx.adam(0.1, state_dtype=jnp.int8), params, source)
    state = runs.import_all_forms(gx.adam(0.1), params, compact)
    chex.assert_trees_all_close(state, source, rtol=1 / 16)


def test_random_key_of_another_transform_is_kept():
    params = runs.make_tree(0)
    optimizer, theirs = (
        optax.chain(optax.add_noise(0.1, 0.5, key=seed), x.sgd(0.1))
        for seed, x in enumerate((gx, optax))
    )
    source = theirs.init(params)
    key_data = jax.random.key_data(source[0].rng_key)
    for key in (source[0].rng_key, np.asarray(key_data)):
        state = gx.import_state(optimizer, params, (source[0]._replace(rng_key=key), source[1]))
        np.testing.assert_array_equal(jax.random.key_data(state[0].rng_key), key_data)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_result_has_the_sharding_of_init(axis_type):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,), devices=jax.devices("cpu"))
    params = jax.device_put(np.ones(128, jnp.bfloat16), NamedSharding(mesh, PartitionSpec("x")))
    optimizer = gx.lars(0.1, state_dtype=jnp.int8)
    expected = jax.tree.map(lambda x: x.sharding, optimizer.init(params))
    for source in (jax.device_get(gx.lars(0.1).init(params)), optax.lars(0.1).init(params)):
        state = gx.import_state(optimizer, params, source)
        assert jax.tree.map(lambda x: x.sharding, state) == expected


@pytest.mark.parametrize("is_committed", [False, True])
def test_result_shares_no_buffer(is_committed):
    params = jax.device_put(runs.make_tree(0), jax.devices("cpu")[1] if is_committed else None)
    optimizer = optax.contrib.schedule_free(gx.gsgd(0.1), 0.1)  # Its init stores the params.
    source = optimizer.init(params)
    state = gx.import_state(optimizer, params, source)
    assert [x.committed for x in jax.tree.leaves(state)] == [
        x.committed for x in jax.tree.leaves(source)
    ]
    ours, theirs = (
        [x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)]
        for tree in (state, (source, params))
    )
    assert len(set(ours) - set(theirs)) == len(ours)
