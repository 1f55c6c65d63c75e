"""Matrices of one shape share their products, and devices share the matrices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gsgd_optax as gx
from gsgd_optax.matrix import stacking
from tests.helpers import assert_close

ORTHOGONALIZE = optax.chain(gx.orthogonalize(), gx.lr_schedule(1.0))


def make_layers(layer_count, shapes=((8, 16), (16, 8))):
    rng = np.random.default_rng(0)
    return [[rng.normal(size=shape) for shape in shapes] for _ in range(layer_count)]


def lower_update(optimizer, params):
    return jax.jit(optimizer.update).lower(params, optimizer.init(params), params)


def compute_updates(optimizer, params):
    return jax.jit(lambda x: optimizer.update(x, optimizer.init(x), x)[0])(params)


@pytest.mark.parametrize("optimizer", [gx.muon(0.1), gx.soap(0.1)], ids=["muon", "soap"])
def test_the_number_of_products_does_not_grow_with_the_layers(optimizer):
    def count_products(params):
        traced = jax.make_jaxpr(lambda x: optimizer.update(x, optimizer.init(x), x))(params)
        return str(traced).count("dot_general")

    assert 0 < count_products(make_layers(2)) == count_products(make_layers(9))


@pytest.mark.parametrize("layer_count", [8, 7])
def test_each_device_of_a_2d_mesh_multiplies_only_its_own_matrices(layer_count, x64):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    layers = make_layers(layer_count, [(8, 16)])
    params = jax.device_put(layers, NamedSharding(mesh, P("a", "b")))
    compiled = lower_update(ORTHOGONALIZE, params).compile()
    assert set(re.findall(r"= f64\[(\d+),\d+,\d+\]\S* dot\(", compiled.as_text())) == {"2"}
    updates = compiled(params, ORTHOGONALIZE.init(params), params)[0]
    assert updates[0][0].sharding.spec == P("a", "b")
    assert_close(np.array(updates), np.array(compute_updates(ORTHOGONALIZE, layers)))


def test_a_stack_above_the_limit_is_split_with_the_same_result(monkeypatch, x64):
    params = make_layers(5, [(8, 16)]), np.random.default_rng(1).normal(size=(7, 8, 16))
    expected = compute_updates(ORTHOGONALIZE, params)
    monkeypatch.setattr(stacking, "MAX_STACK_SIZE", 3 * 8 * 16)
    assert_close(compute_updates(ORTHOGONALIZE, params), expected)
    text = lower_update(ORTHOGONALIZE, params).as_text()
    assert max(map(int, re.findall(r"dot_general.*-> tensor<(\d+)x(?:\d+x){2}", text))) <= 3


def test_paths_that_print_alike_keep_their_own_bases():
    params = {"a/b": jnp.ones((3, 2)), "a": {"b": jnp.ones((4, 2))}}
    for optimizer in gx.soap(0.1), gx.auto(10):
        updates = jax.eval_shape(functools.partial(compute_updates, optimizer), params)
        assert jax.tree.map(jnp.shape, updates) == {"a/b": (3, 2), "a": {"b": (4, 2)}}


def test_consecutive_stages_pass_one_stack_along(x64):
    def count_concatenations(optimizer):
        return lower_update(optimizer, layers).as_text().count("stablehlo.concatenate")

    layers = make_layers(5, [(8, 16)])
    twice = optax.chain(gx.orthogonalize(), gx.orthogonalize(), gx.lr_schedule(1.0))
    assert count_concatenations(twice) == count_concatenations(ORTHOGONALIZE) == 1
    expected = compute_updates(ORTHOGONALIZE, compute_updates(ORTHOGONALIZE, layers))
    assert_close(np.array(compute_updates(twice, layers)), -np.array(expected))
