"""`eigenbasis` and `soap` against literal versions."""

import jax
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from tests import oracles
from tests.helpers import apply_gradients, assert_close


def test_eigenbasis_follows_literal_one_sided_soap(x64):
    grads = np.random.default_rng(0).normal(size=(35, 5, 7))
    adam = gx.ema_second_moment(0.9), gx.variance_correction(1e-6), gx.ema_first_moment(0.8)
    optimizer = optax.chain(gx.eigenbasis(*adam, decay=0.6), gx.lr_schedule(0.1))
    actual = apply_gradients(optimizer, 0 * grads[0], grads)[0]
    assert_close(actual, oracles.one_sided_soap(grads, 0.1), 1e-9)


def test_soap_follows_the_paper_with_two_sides_one_side_and_none(x64):
    rng = np.random.default_rng(0)
    shapes = {"both": (4, 5), "twin": (4, 5), "left": (3, 7), "right": (7, 3), "neither": (7, 7)}
    grads = {name: rng.normal(size=(30, *shape)) for name, shape in shapes.items()}
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    optimizer = gx.soap(0.1, 0.8, 0.9, 1e-3, 0.05, refresh_interval=4, max_size=5)
    expected = {
        name: oracles.soap(params[name], grads[name], 0.1, 0.8, 0.9, 1e-3, 0.05, 4, 5)
        for name in shapes
    }
    assert_close(apply_gradients(optimizer, params, grads)[0], expected, 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_bases_are_orthonormal_for_any_leaf_and_gradient(dtype):
    """A linear A commutes with a rotation, so rotating in and out must change nothing."""
    rng, grads = np.random.default_rng(0), []
    for shape in (), (1, 9), (6, 2), (3, 3, 20, 4), (3, 6, 2), (2, 50):
        g = rng.normal(size=(5, *shape)) + (dtype is np.complex64) * 1j * rng.normal(
            size=(5, *shape)
        )
        g[0], g[1] = 0, np.eye(1, g[1].size).reshape(shape)
        grads.append(g.astype(dtype) if dtype is np.complex64 else g.real.astype(dtype))
    stage = gx.eigenbasis(gx.ema_first_moment(0.0), two_sided=True)
    params = tuple(0 * g[0] for g in grads)
    actual = apply_gradients(optax.chain(stage, gx.lr_schedule(1.0)), params, tuple(grads))[0]
    assert_close(actual, tuple(-g.sum(0) for g in grads), 1e-4)


def test_a_long_axis_finds_its_leading_direction_in_linear_memory(x64):
    direction = np.random.default_rng(0).normal(size=(5000, 1))
    grads = direction * np.ones((1, 1, 3))
    stage = gx.eigenbasis(gx.ema_second_moment(0.0), gx.variance_correction(1.0), rank=4)
    params, state = apply_gradients(optax.chain(stage, gx.lr_schedule(1.0)), 0 * grads[0], grads)
    assert_close(params, -grads[0] / np.sqrt(1 + np.sum(direction**2)), 1e-3)
    assert max(leaf.size for leaf in jax.tree.leaves(state)) == 5000 * 4


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only LAPACK's batches can deadlock.")
def test_no_factorization_is_batched_on_cpu_even_under_vmap():
    optimizer, params = gx.soap(0.1), jax.numpy.ones((3, 5, 6, 6))
    update, state = jax.jit(jax.vmap(optimizer.update)), jax.vmap(optimizer.init)(params)
    lines = update.lower(params, state, params).as_text().splitlines()
    calls = [line for line in lines if "@lapack_" in line]
    assert calls
    assert all('num_batch_dims = "0"' in call for call in calls)
