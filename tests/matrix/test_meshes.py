"""On any mesh, a matrix optimizer follows one device, and sends each weight once."""

import math

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gsgd_optax as gx
from benchmarks.cost_model import estimate_cost
from tests.helpers import assert_close

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
TWO_AXES = {"fsdp": 4, "tensor": 2}
THREE_AXES = {"data": 2, "fsdp": 2, "tensor": 2}
COLUMNS, ROWS = ("fsdp", "tensor"), ("tensor", "fsdp")


def make_normuon():
    stages = gx.ema_first_moment(), gx.orthogonalize(), gx.normalize_rows(0.9)
    return optax.chain(*stages, gx.lr_schedule(0.1))


OPTIMIZERS = {
    "muon": lambda: gx.muon(0.1),
    "normuon": make_normuon,
    "shampoo": lambda: gx.shampoo(0.1, kl=True, matrix_eps=1e-3, block_size=24),
    "auto": lambda: gx.auto(10, orthogonalize=True),
    # The hyperparameters are then traced, with the mesh's axis types.
    "soap": lambda: optax.inject_hyperparams(gx.soap)(0.1, eps=1e-3),
}
# The mesh, its axis types, and the shape and spec of each leaf.
CASES = {
    "one axis": ({"fsdp": 8}, AUTO, [((16, 48), ("fsdp",))] * 8),
    "two axes": (TWO_AXES, AUTO, [((16, 48), COLUMNS), ((48, 16), ROWS)] * 8),
    "explicit": (TWO_AXES, EXPLICIT, [((48, 16), ROWS)] * 8),
    "mixed types": (TWO_AXES, (EXPLICIT, AUTO), [((48, 16), ROWS)] * 7),
    "three axes": (THREE_AXES, AUTO, [((48, 16), (("data", "fsdp"), "tensor"))] * 8),
    "replicas": (THREE_AXES, EXPLICIT, [((48, 16), ROWS)] * 8),
    "two shardings": (TWO_AXES, AUTO, [((40, 40), COLUMNS), ((40, 40), ROWS)] * 4),
    "scanned": (TWO_AXES, AUTO, [((4, 48, 16), (None, *ROWS))] * 2),
    "experts": ({"expert": 4, "tensor": 2}, AUTO, [((4, 48, 16), ("expert", "tensor"))] * 2),
    "scanned experts": (
        {"expert": 4, "tensor": 2},
        EXPLICIT,
        [((4, 4, 48, 16), (None, "expert", "tensor"))],
    ),
    "uneven": (TWO_AXES, AUTO, [((48, 16), ROWS)] * 12),
    "four matrices": (TWO_AXES, EXPLICIT, [((40, 40), COLUMNS)] * 4),
    "odd long side": (TWO_AXES, AUTO, [((16, 204), COLUMNS)]),
    "two axes on one side": ({"a": 2, "b": 4}, AUTO, [((8, 96), (None, ("a", "b")))] * 2),
    "uneven on odd sides": ({"a": 3, "b": 2}, AUTO, [((4, 48, 16), (None, "a", "b"))] * 5),
    "one matrix": (TWO_AXES, AUTO, [((16, 512), COLUMNS)]),
}


def put_on_mesh(case, leaves=None):
    sizes, types, default_leaves = CASES[case]
    types = types if isinstance(types, tuple) else (types,) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)
    rng = np.random.default_rng(0)
    return mesh, [
        jax.device_put(rng.normal(size=shape), NamedSharding(mesh, P(*spec)))
        for shape, spec in leaves or default_leaves
    ]


def make_step(optimizer):
    @jax.jit
    def take_step(params, state):
        updates, state = optimizer.update(jax.tree.map(jax.numpy.sin, params), state, params)
        return optax.apply_updates(params, updates), state

    return take_step


def get_shard_shapes(tree):
    return jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), tree)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("auto", case) for case in CASES),
        *(("soap", case) for case in ("explicit", "uneven", "odd long side")),
        *(("muon", case) for case in ("two axes", "four matrices")),
        *(("normuon", case) for case in ("mixed types", "experts")),
        ("shampoo", "mixed types"),
    ],
)
def test_a_mesh_follows_one_device_with_no_involuntary_rematerialization(name, case, capfd, x64):
    optimizer, (mesh, params) = OPTIMIZERS[name](), put_on_mesh(case)
    take_step, host_params = make_step(optimizer), jax.device_get(params)
    expected = take_step(*take_step(host_params, optimizer.init(host_params)))[0]
    with jax.set_mesh(mesh):
        start = params, optimizer.init(params)
        actual = take_step(*take_step(*start))
    assert "rematerialization" not in capfd.readouterr().err
    assert get_shard_shapes(actual) == get_shard_shapes(start)
    assert_close(tuple(actual[0]), tuple(expected), 1e-6)
    large = [x for x in jax.tree.leaves(start[1]) if x.ndim == 3 and x.size >= params[0].size]
    assert all(x.addressable_data(0).size <= x.size // 4 for x in large)


def test_xla_reports_a_rematerialization_where_the_test_above_looks(capfd):
    mesh, (x,) = put_on_mesh("two axes", [((8, 48, 16), (None, *COLUMNS))])
    jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P(COLUMNS))).lower(x).compile()
    assert "rematerialization" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("case", "axis_count"),
    [
        ("one axis", 1),
        ("two axes", 2),
        ("explicit", 2),
        ("three axes", 3),
        ("scanned", 2),
        ("experts", 1),
    ],
)
def test_muon_sends_each_weight_out_and_back_once_for_each_mesh_axis(case, axis_count):
    optimizer, (_, params) = gx.muon(0.1), put_on_mesh(case)
    text = make_step(optimizer).lower(params, optimizer.init(params)).compile().as_text()
    local_count = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in params)
    assert estimate_cost(text).received_byte_count == 8 * axis_count * local_count


@pytest.mark.parametrize("case", ["two axes", "explicit"])
def test_an_eager_step_and_a_jitted_init_give_the_same_result(case, x64):
    optimizer, (_, params) = make_normuon(), put_on_mesh(case, [((48, 16), ROWS)] * 7)
    state = jax.jit(optimizer.init)(params)
    assert not optax.tree.get(state, "stacks")[0].sharding.is_fully_replicated
    actual, expected = (
        f(params, state, params) for f in (optimizer.update, jax.jit(optimizer.update))
    )
    assert get_shard_shapes(actual) == get_shard_shapes(expected)
    assert_close(tuple(actual[0]), tuple(expected[0]), 1e-10)
