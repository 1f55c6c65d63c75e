"""Four simulated devices give one device's trajectory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gsgd_optax as gx
from tests.catalog import AUTOMATIC, COMPACT, ELEMENTWISE, GLOBAL_NORM, OPTIMIZERS, WHOLE_ARRAY
from tests.helpers import assert_close, assert_identical, make_regression, take_step

pytestmark = pytest.mark.usefixtures("x64")
rng = np.random.default_rng(0)
PARAMS = {"w": rng.normal(size=(8, 32)), "b": rng.normal(size=3)}
SCALE = rng.uniform(0.5, 2, size=(8, 32))
SHARDED, REPLICATED = {"w": P("d"), "b": P()}, {"w": P(), "b": P()}
COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
RATE, STEPS = 0.05, 5


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), axis_types=(axis_type,), devices=jax.devices("cpu")[:4])


def put_on_mesh(tree, specs, mesh):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), tree, specs)


def loss(params):
    return jnp.sum(SCALE * params["w"] ** 2) / 2 + jnp.sum(params["b"] ** 2)


def train(optimizer, loss, params):
    def scan_body(carry, _):
        return take_step(optimizer, loss, *carry), None

    return jax.lax.scan(scan_body, (params, optimizer.init(params)), length=STEPS)[0][0]


def get_shard_shapes(tree):
    return jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), tree)


def check_sharded_runs(name, axis_type):
    optimizer, mesh = OPTIMIZERS[name](RATE), make_mesh(axis_type)
    expected = train(optimizer, loss, PARAMS)
    state = jax.jit(optimizer.init)(put_on_mesh(PARAMS, SHARDED, mesh))
    assert all(
        x.sharding.shard_shape(x.shape)[-2] == 2
        for x in jax.tree.leaves(state)
        if x.shape == (8, 32)
    )
    compiled = jax.jit(lambda params, state: take_step(optimizer, loss, params, state))
    # With this state, sharded weights are fully sharded training and replicated ones are ZeRO-1.
    for specs in (SHARDED, REPLICATED):
        start = carry = put_on_mesh(PARAMS, specs, mesh), state
        for _ in range(STEPS):
            carry = compiled(*carry)
        assert get_shard_shapes(carry) == get_shard_shapes(start)
        assert_close(carry[0], expected, 0.1 if name in COMPACT else 1e-7)


@pytest.mark.parametrize(
    "name",
    [
        "five_stages",
        "fista",
        "adadelta",
        "schedule_free_adamw",
        "sgd_bb",
        "cauchy",
        "prodigy",
        *COMPACT,
        *WHOLE_ARRAY,
    ],
)
def test_fully_sharded_and_zero_1_keep_their_sharding_and_trajectory(name):
    check_sharded_runs(name, AxisType.Auto)


@pytest.mark.parametrize(
    "name",
    [
        "nesterov",
        "bb",
        "gsgd_int8",
        "adafactor",
        "soap",
        "shampoo",
        "normuon",
        "average_params",
        *AUTOMATIC,
    ],
)
def test_explicit_mesh_preserves_sharding(name):
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        check_sharded_runs(name, AxisType.Explicit)


@pytest.mark.parametrize("name", [*ELEMENTWISE, *COMPACT])
def test_an_elementwise_step_has_no_collective(name):
    optimizer = OPTIMIZERS[name](RATE)
    params = put_on_mesh(jax.tree.map(jnp.bfloat16, PARAMS), SHARDED, make_mesh())
    update = jax.jit(optimizer.update).lower(params, optimizer.init(params), params)
    assert not COLLECTIVE.search(update.compile().as_text())


def test_weights_of_one_shape_keep_their_different_shardings():
    optimizer = gx.adam(RATE)
    params = put_on_mesh([np.ones((8, 8))] * 3, [P("d"), P(None, "d"), P()], make_mesh())
    update = jax.jit(optimizer.update).lower(params, optimizer.init(params), params).compile()
    assert not COLLECTIVE.search(update.as_text())
    assert get_shard_shapes(update(params, optimizer.init(params), params)[0]) == [
        (2, 8),
        (8, 2),
        (8, 8),
    ]


def test_eager_step_preserves_sharding():
    optimizer, mesh = gx.adam(RATE), make_mesh()
    start = (
        put_on_mesh(PARAMS, REPLICATED, mesh),
        optimizer.init(put_on_mesh(PARAMS, SHARDED, mesh)),
    )
    after = take_step(optimizer, loss, *start)
    assert get_shard_shapes(after) == get_shard_shapes(start)
    after = jax.jit(lambda *carry: take_step(optimizer, loss, *carry))(*start)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, start)


@pytest.mark.parametrize("name", [*GLOBAL_NORM, "fista"])
def test_shard_map_measures_across_shards_and_counts_a_replicated_leaf_once(name):
    make = GLOBAL_NORM[name]("d") if name in GLOBAL_NORM else OPTIMIZERS[name]

    def run_local(params, scale):
        def loss(params):
            return jax.lax.psum(jnp.sum(scale * params["w"] ** 2) / 2, "d") + jnp.sum(
                params["b"] ** 2
            )

        return train(make(RATE), loss, params)

    mapped = jax.shard_map(
        run_local, mesh=make_mesh(), in_specs=(SHARDED, P("d")), out_specs=SHARDED
    )
    assert_close(jax.jit(mapped)(PARAMS, SCALE), train(OPTIMIZERS[name](RATE), loss, PARAMS), 1e-9)


@pytest.mark.parametrize("name", ["polyak", "cauchy", "restart", "gsgd_int8", "muon", *AUTOMATIC])
def test_data_parallel_replicas_stay_identical_though_each_has_its_own_loss(name):
    mean_loss, params, data = make_regression(48)
    optimizer = OPTIMIZERS[name](1.0 if name == "polyak" else RATE)

    def run_replica(batch):
        def scan_body(carry, _):
            value, grads = jax.value_and_grad(mean_loss)(carry[0], batch)
            extra = {"value": value, "value_fn": lambda params: mean_loss(params, batch)}
            updates, state = optimizer.update(
                jax.lax.pmean(grads, "d"), carry[1], carry[0], **extra
            )
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(scan_body, (params, optimizer.init(params)), length=STEPS)[0][0]["w"]

    shards = jax.tree.map(lambda x: x.reshape(4, 12, *x.shape[1:]), data)
    replicas = np.asarray(jax.pmap(run_replica, "d", devices=jax.devices("cpu")[:4])(shards))
    assert_identical(replicas, np.stack([replicas[0]] * 4))
    assert_close(replicas[0], train(optimizer, lambda p: mean_loss(p, data), params)["w"], 1e-6)


@pytest.mark.parametrize(("size", "batch_size"), [(50, 8), (44, 8), (50, 7), (48, None)])
def test_fit_on_a_mesh_equals_one_device(size, batch_size):
    problem, optimizer = make_regression(size), gx.nesterov(0.02, policy=gx.policies.adagrad_norm())
    alone, together = (
        gx.fit(*problem, optimizer, epochs=3, batch_size=batch_size, mesh=mesh)
        for mesh in (None, make_mesh(AxisType.Explicit))
    )
    assert len(together.params["w"].devices()) == 4
    assert_close((together.params, together.history), (alone.params, alone.history))


def test_fit_shards_each_batch_and_keeps_sharded_weights_sharded():
    mean_loss, params, data = make_regression(48)
    mesh, seen = make_mesh(), []

    def inspect_batch(params, batch):
        jax.debug.inspect_array_sharding(
            batch[0], callback=lambda s: seen.append(s.shard_shape((8, 4)))
        )
        return mean_loss(params, batch)

    result = gx.fit(
        inspect_batch,
        put_on_mesh(params, SHARDED, mesh),
        data,
        gx.adam(0.1),
        epochs=2,
        batch_size=8,
        mesh=mesh,
    )
    assert seen == [(2, 4)]
    assert (
        get_shard_shapes(result.params)
        == get_shard_shapes(optax.tree.get(result.opt_state, "mu"))
        == {"w": (1,), "b": ()}
    )


def test_a_sharded_step_lowers_for_cuda_and_tpu():
    optimizer, params = gx.adamw(RATE), put_on_mesh(PARAMS, SHARDED, make_mesh())
    exported = jax.export.export(jax.jit(optimizer.update), platforms=["cuda", "tpu"])(
        params, optimizer.init(params), params
    )
    assert exported.nr_devices == 4
    assert "callback" not in exported.mlir_module()


@pytest.mark.parametrize("name", ["polyak", "cauchy"])
def test_a_loss_is_averaged_only_over_devices_that_share_the_gradient(name):
    mean_loss, params, data = make_regression(48)
    optimizer, shards = (
        OPTIMIZERS[name](1.0),
        jax.tree.map(lambda x: x.reshape(4, 12, *x.shape[1:]), data),
    )

    def run_independently(batch):
        return train(optimizer, lambda p: mean_loss(p, batch), params)

    assert_close(
        jax.pmap(run_independently, devices=jax.devices("cpu")[:4])(shards),
        jax.vmap(run_independently)(shards),
        1e-9,
    )

    def take_shared_step(batch):
        grads = jax.grad(lambda p: jax.lax.pmean(mean_loss(p, batch), "d"))(params)
        extra = {"value": mean_loss(params, batch), "value_fn": lambda p: mean_loss(p, batch)}
        return optimizer.update(grads, optimizer.init(params), params, **extra)[0]

    mapped = jax.shard_map(take_shared_step, mesh=make_mesh(), in_specs=P("d"), out_specs=P())
    expected = take_step(optimizer, lambda p: mean_loss(p, data), params, optimizer.init(params))[0]
    assert_close(jax.jit(mapped)(data), expected, 1e-9)


@pytest.mark.parametrize("name", WHOLE_ARRAY)
def test_a_step_that_needs_whole_arrays_raises_on_the_shards_of_shard_map(name):
    optimizer = OPTIMIZERS[name](RATE)
    mapped = jax.shard_map(
        lambda params: optimizer.update(params, optimizer.init(params), params)[0],
        mesh=make_mesh(),
        in_specs=(SHARDED,),
        out_specs=SHARDED,
    )
    with pytest.raises(ValueError, match=r"needs each array whole.*shard_map.*under jit"):
        jax.eval_shape(mapped, PARAMS)


@pytest.mark.skipif("jax_use_shardy_partitioner" not in jax.config.values, reason="needs GSPMD")
def test_a_sharded_step_runs_with_the_gspmd_partitioner():
    params = put_on_mesh(PARAMS, SHARDED, make_mesh())
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        actual, expected = (
            jax.jit(x.update)(params, x.init(params), params)[0]
            for x in (gx.adam(RATE), optax.adam(RATE))
        )
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((257, 768), P(None, "d")),
        ((768, 12, 8), P(None, "d")),
        ((768, 12, 8), P("d")),
        ((1000,), P("d")),
    ],
)
def test_int8_blocks_add_no_collective_on_odd_shapes(shape, spec):
    optimizer, params = (
        gx.adamw(RATE, state_dtype=jnp.int8),
        put_on_mesh(jnp.ones(shape, jnp.bfloat16), spec, make_mesh()),
    )
    update = jax.jit(optimizer.update).lower(params, optimizer.init(params), params)
    assert not COLLECTIVE.search(update.compile().as_text())


def test_replicated_weights_get_replicated_bases_and_step_inside_shard_map():
    optimizer, mesh = OPTIMIZERS["soap"](RATE), make_mesh()
    params = put_on_mesh(PARAMS, REPLICATED, mesh)
    state = optimizer.init(params)
    assert all(x.sharding.is_fully_replicated for x in jax.tree.leaves(state))
    mapped = jax.shard_map(optimizer.update, mesh=mesh, in_specs=P(), out_specs=P())
    expected, _ = jax.jit(optimizer.update)(PARAMS, optimizer.init(PARAMS), PARAMS)
    assert_close(jax.jit(mapped)(params, state, params)[0], expected)
    bases = optax.tree.get(optimizer.init(put_on_mesh(PARAMS, SHARDED, mesh)), "bases")
    assert not any(x.sharding.is_fully_replicated for x in jax.tree.leaves(bases))
