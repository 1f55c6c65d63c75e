"""`eigenbasis` and `soap` against literal versions."""

import re

import jax
import numpy as np
import optax
import pytest

import gsgd_optax as gx
from gsgd_optax.stages.linalg.qr import compute_q_factor
from tests import oracles
from tests.helpers import apply_gradients, assert_close, run_optimizer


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
    # The bases take turns, in the order of their matrices' shapes.
    leads = {"left": (0, None), "both": (1, 2), "twin": (1, 2), "right": (None, 3)}
    leads["neither"] = None, None
    expected = {
        name: oracles.soap(params[name], grads[name], 0.1, 0.8, 0.9, 1e-3, 0.05, 4, leads[name])
        for name in shapes
    }
    assert_close(apply_gradients(optimizer, params, grads)[0], expected, 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_bases_are_orthonormal_for_any_leaf_and_gradient(dtype):
    """A linear A commutes with a rotation, so rotating in and out must change nothing."""
    rng, grads = np.random.default_rng(0), []
    for shape in (), (1, 9), (6, 2), (3, 3, 20, 4), (3, 6, 2), (2, 50), (3, 32):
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


def make_gradients(kind, size):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, size)))[0] for _ in range(2))
    return {
        "zero": np.zeros((size, size)),
        "constant": np.ones((size, size)),
        "one entry": np.eye(size)[3][:, None] * np.eye(size)[-1],
        "rank 3": left[:, :3] @ right[:3],
        "graded": left * np.geomspace(1, 1e-6, size) @ right,
    }[kind]


@pytest.mark.parametrize("size", [20, 40, 301])
def test_a_full_basis_is_the_q_of_lapack_and_orthonormal_on_singular_gradients(size):
    kinds = "zero", "constant", "one entry", "rank 3", "graded"
    grads = np.stack([make_gradients(kind, size) for kind in kinds]).astype(np.float32)
    stage = gx.eigenbasis(gx.ema_first_moment(), rank=None)
    optimizer = optax.chain(stage, gx.lr_schedule(1.0))
    step, state = jax.jit(optimizer.update), optimizer.init(grads)
    for k in range(3):
        state = step(grads, state)[1]
        u = np.float64(optax.tree.get(state, "u"))
        assert_close(u.mT @ u - np.eye(size), 0, 2e-5)
        if k == 0:  # Beyond its first columns, Q depends on rounding.
            for q, g, count in zip(u, np.float64(grads), (size, 1, size, 3, 2), strict=True):
                expected = oracles.refresh_basis(g @ g.T, np.eye(size))
                assert_close(q[:, :count], expected[:, :count], 1e-3)


def test_blocks_of_columns_give_the_q_of_lapack(x64):
    grads = np.random.default_rng(0).normal(size=(1, 301, 400))
    optimizer = optax.chain(gx.eigenbasis(gx.ema_first_moment(), rank=None), gx.lr_schedule(1.0))
    u = optax.tree.get(apply_gradients(optimizer, grads[0], grads)[1], "u")[0]
    assert_close(u, oracles.refresh_basis(grads[0] @ grads[0].T, np.eye(301)), 1e-9)


def test_the_blocks_of_an_accelerator_give_the_q_of_lapack(monkeypatch, x64):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    target = np.random.default_rng(0).normal(size=(301, 301))
    q, r = np.linalg.qr(target)
    assert_close(compute_q_factor(target[None], "highest")[0], q * np.sign(np.diag(r)), 1e-9)


@pytest.mark.parametrize("optimizer", [gx.soap(0.1), gx.auto(10)], ids=["soap", "auto"])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_calls_no_qr_or_lu_solver(optimizer, platform):
    params = [jax.numpy.ones(shape) for shape in ((300, 40), (8, 8))]
    traced = jax.jit(optimizer.update).trace(params, jax.eval_shape(optimizer.init, params), params)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert not re.search("geqrf|orgqr|getrf|@Qr|Householder|LuDecomposition", text)


@pytest.mark.parametrize("stages", [(), (gx.map_direction(lambda d: d),)], ids=["stacks", "leaves"])
def test_a_matrix_without_a_gradient_keeps_its_state_beside_one_that_has_one(stages, x64):
    grads = np.random.default_rng(0).normal(size=(4, 2, 5, 7))
    adam = gx.ema_second_moment(0.9), gx.variance_correction(1e-6), gx.ema_first_moment(0.8)
    optimizer = optax.chain(gx.eigenbasis(*adam, *stages, decay=0.6), gx.lr_schedule(0.1))
    params = [np.zeros((5, 7))] * 2
    state = optimizer.init(params)
    for k, (first, second) in enumerate(grads):
        updates, state = jax.jit(optimizer.update)(
            [first, None if k == 2 else second], state, params
        )
        params = optax.apply_updates(params, updates)
    assert_close(params[0], oracles.one_sided_soap(grads[:, 0], 0.1), 1e-9)
    assert_close(params[1], oracles.one_sided_soap(grads[[0, 1, 3], 1], 0.1), 1e-9)


def test_a_stage_that_reduces_over_a_leaf_sees_each_leaf_by_itself(x64):
    grads = [np.ones((3, 4)), 10 * np.ones((3, 4))]
    optimizer = optax.chain(gx.eigenbasis(gx.clip_direction_rms(0.5)), gx.lr_schedule(1.0))
    assert_close(np.array(optimizer.update(grads, optimizer.init(grads))[0]), -0.5)


def test_soap_reaches_the_loss_of_the_reference_on_an_ill_conditioned_quadratic():
    rng = np.random.default_rng(0)
    rotations = np.linalg.qr(rng.normal(size=(2, 32, 32)))[0]
    (a, b), start = rotations * np.geomspace(1, 1e-4, 32) @ rotations.mT, rng.normal(size=(32, 32))

    def compute_loss(w):
        return (w * (a @ w @ b)).sum() / 2

    expected = oracles.reference_soap(lambda w: a @ w @ b, start, np.linspace(0.3, 0, 301)[:-1])
    optimizer = gx.soap(optax.linear_schedule(0.3, 0, 300), weight_decay=None)
    actual = run_optimizer(optimizer, compute_loss, start, 300)[-1]
    assert compute_loss(actual) < 4 * compute_loss(expected)


def test_a_cpu_calls_no_lapack_routine():
    optimizer, params = gx.soap(0.1), jax.numpy.ones((40, 6))
    traced = jax.jit(optimizer.update).trace(params, jax.eval_shape(optimizer.init, params), params)
    assert "lapack" not in traced.lower(lowering_platforms=("cpu",)).as_text()
